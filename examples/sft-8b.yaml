# TRL's own arguments, as given to `trl sft --config sft-8b.yaml`. gpuprobe reads the file as it is.
model_name_or_path: ./llama-8b  # or a Hugging Face id, such as meta-llama/Llama-3.1-8B
dataset_name: ./data
output_dir: out/sft
dtype: bfloat16
bf16: true
attn_implementation: flash_attention_2
max_length: 8192
packing: true
per_device_train_batch_size: 16
gradient_checkpointing: true
use_peft: true
lora_r: 16
lora_target_modules: all-linear
learning_rate: 2.0e-4
