import tiny
from datasets import Dataset
from peft import LoraConfig
from transformers import LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

SFTTrainer(
    LlamaForCausalLM(tiny.llama()),
    SFTConfig(per_device_train_batch_size=4, gradient_checkpointing=False, **tiny.TRAINING),
    train_dataset=Dataset.from_list([{"text": tiny.text(255)} for _ in range(8)]),
    processing_class=tiny.tokenizer(),
    peft_config=LoraConfig(r=16, target_modules="all-linear", use_dora=True, task_type="CAUSAL_LM"),
).train()
