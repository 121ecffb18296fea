"""Generation, whose cache is largest at the last token."""

import torch
from parts import DEVICE
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
config = LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0)
model = LlamaForCausalLM._from_config(config, attn_implementation="eager").to(DEVICE).eval()
tokens = model.generate(torch.ones(32, 4, dtype=torch.long, device=DEVICE), max_new_tokens=150)
assert tokens.shape == (32, 154)
