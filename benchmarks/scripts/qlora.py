"""QLoRA on every linear layer, of the model whose config file is the argument."""

import shutil
import sys
import tempfile

import bitsandbytes  # noqa: F401
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments


def main(config):
    folder = tempfile.mkdtemp()
    shutil.copy(config, f"{folder}/config.json")
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=quantization)
    adapters = LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM")
    model = get_peft_model(prepare_model_for_kbit_training(model), adapters)
    ids = torch.arange(2048)
    settings = TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=8, bf16=True, optim="paged_adamw_8bit"
    )
    Trainer(model, settings, train_dataset=[{"input_ids": ids, "labels": ids}] * 10_000).train()


if __name__ == "__main__":
    main(sys.argv[1])
