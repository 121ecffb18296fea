"""Trainer, whose evaluation gathers every logit for the metrics."""

import tempfile

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM._from_config(LlamaConfig(**sizes, use_cache=False), attn_implementation="eager")
samples = [{"input_ids": [5] * 32, "labels": [5] * 32}] * 320
arguments = TrainingArguments(
    tempfile.mkdtemp(dir="."),
    max_steps=12,
    gradient_accumulation_steps=3,
    eval_strategy="steps",
    eval_steps=10,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=samples, eval_dataset=samples, compute_metrics=lambda _: {}).train()
