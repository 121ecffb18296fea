"""Latent diffusion: a frozen VAE and text encoder feed a UNet, and a pipeline then draws a picture."""

import tiny
import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

vae = AutoencoderKL(
    down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, block_out_channels=[32, 64]
)
encoder = CLIPTextModel(
    CLIPTextConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=256, intermediate_size=1024, num_hidden_layers=4, eos_token_id=2
    )
)
unet = UNet2DConditionModel(
    sample_size=32,
    block_out_channels=[64, 128],
    layers_per_block=1,
    down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
    up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    cross_attention_dim=256,
)
for model in (vae.requires_grad_(False), encoder.requires_grad_(False), unet):
    model.to(tiny.DEVICE)
scheduler = DDPMScheduler(steps_offset=1, clip_sample=False)
optimizer = torch.optim.AdamW(unet.parameters(), fused=True)
for _ in range(2):
    latents = vae.encode(torch.rand(4, 3, 64, 64).to(tiny.DEVICE)).latent_dist.sample()
    context = encoder(torch.randint(tiny.VOCABULARY, (4, 77)).to(tiny.DEVICE))[0]
    noise, times = torch.randn_like(latents), torch.randint(1000, (4,), device=tiny.DEVICE)
    loss = torch.nn.functional.mse_loss(unet(scheduler.add_noise(latents, noise, times), times, context).sample, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
pipeline = StableDiffusionPipeline(vae, encoder, None, unet, scheduler, None, None, requires_safety_checker=False)
pipeline(prompt_embeds=context[:1], negative_prompt_embeds=context[1:2], num_inference_steps=2)
