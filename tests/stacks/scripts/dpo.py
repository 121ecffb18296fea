import tiny
from datasets import Dataset
from transformers import LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

pairs = [{"prompt": tiny.text(64), "chosen": tiny.text(190), "rejected": tiny.text(120)} for _ in range(8)]
DPOTrainer(
    LlamaForCausalLM(tiny.llama()),
    LlamaForCausalLM(tiny.llama()),
    DPOConfig(per_device_train_batch_size=4, **tiny.TRAINING),
    train_dataset=Dataset.from_list(pairs),
    processing_class=tiny.tokenizer(),
).train()
