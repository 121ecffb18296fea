import tiny
from datasets import Dataset
from transformers import LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


LlamaForCausalLM(tiny.llama()).save_pretrained("policy")
settings = GRPOConfig(
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=96,
    # No completion ends early in the real run, as none does in a dry run.
    generation_kwargs={"min_new_tokens": 96},
    # Above zero, a reference model is loaded.
    beta=0.04,
    **tiny.TRAINING,
)
prompts = Dataset.from_list([{"prompt": tiny.text(160)} for _ in range(8)])
GRPOTrainer("policy", length, settings, train_dataset=prompts, processing_class=tiny.tokenizer()).train()
