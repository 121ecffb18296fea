"""The settings that no reader took. Each is known to be harmless, is named as unmodelled, or is listed as unread."""

from __future__ import annotations

import os
import re

from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section, is_off

MOST_LISTED = 12

# Whole names. They concern data, schedules, logging, saving or the launch, and leave GPU memory alone.
_HARMLESS = r"""(?x)
    (?: adam | chat_template | comet | dataloader | datasets? | early_stopping | hub | log | logging | loraplus
      | loss_watchdog | lr | main | mlflow | neftune | otel | pissa | preprocessing | profiler | push | rdzv | save
      | shuffle | swanlab | tokenizer | tpu | trackio | wandb | warmup | cosine | sample_packing | streaming
      | liger | export | ray ) (?:_\w+)?
  | \w+ _ (?: dir | file | folder | token | seed | steps | timeout | epochs? | strategy_name | samples | split | lr
            | revision | version | column_name | columns | tokens_per_second | rate | decay | template | workers )
  | use_ (?: wandb | tensorboard | mlflow | comet | swanlab | otel_metrics | ray | fast_tokenizer | rslora | auth_token
           | dft_loss | reentrant_gc | orig_params )
  | (?: hf_use_auth | ms_hub | om_hub )? _? token | seed | debug | strict | project | run_name | report_to | revision
  | disable_tqdm | disable_shuffling | max_grad_norm | gradient_clipping | tf32 | template | trust_remote_code
  | resume_from_checkpoint | auto_resume_from_checkpoints | load_best_model_at_end | metric_for_best_model
  | greater_is_better | ignore_data_skip | restore_callback_states_from_checkpoint | enable_jit_checkpoint
  | full_determinism | skip_memory_metrics | include_num_input_tokens_seen | include_tkps | label_names | local_rank
  | eval_ (?: delay | on_start | dataset | packing | sample_packing | table_size | max_new_tokens | on_each_dataset
            | do_concat_batches | use_gather_object ) | evals_per_epoch | saves_per_epoch | prediction_loss_only
  | average_tokens_across_devices | group_by_length | train_sampling_strategy | accelerator_config
  | ddp_ (?: backend | broadcast_buffers | bucket_cap_mb | find_unused_parameters | static_graph )
  | low_cpu_mem_usage | fsdp_transformer_layer_cls_to_wrap | half_precision_backend
  | packing | packing_strategy | neat_packing | padding_free | batch_flattening | pad_to_\w+ | truncation_mode
  | completion_only_loss | assistant_only_loss | train_on_(?:inputs|prompt) | mask_history | excess_length_strategy
  | ignore_pad_token_for_loss | overwrite_cache | buffer_size | mix_strategy | interleave_probs | tokenized_path
  | enable_thinking | default_system(?:_message)? | tool_format | plot_loss | skip_prepare_dataset | _\w+
  | (?:added_|eot_|special_)tokens(?:_overrides)? | data_(?:path|files|shared_file_system) | length_column_name
  | fp16_(?:opt_level|backend) | past_index | batch_eval_metrics
  | pretraining_dataset | pretrain_multipack_\w+ | is_\w+_derived_model | revision_of_model | router_aux_loss_coef
  | (?:lora_)? (?: alpha | alpha_pattern | fan_in_fan_out ) | (?:peft_)? init_lora_weights | peft_use_rslora
  | create_new_adapter | bnb_4bit_(?:quant_type|quant_storage|compute_dtype) | quantization_type
"""

# Whole names -> what they bring, and the job key that replaces them.
_UNMODELLED = (
    (
        r"(?:rl_)?beta|rl|trl|(?:dpo|kto|ppo|orpo|cpo|simpo|pref)_\w+|\w*ref_(?:model|log_probs)\w*|reward_\w+"
        r"|num_generations|max_(?:prompt|completion)_len\w*|(?:un)?desirable_weight|use_vllm|vllm\w*",
        "preference or reinforcement training, with its reference model, pairs or generation",
        "",
    ),
    (r"\w*modules_to_save|additional_target|\w*trainable_token_indices", "layers trained in full beside LoRA", "lora"),
    (r"\w*use_dora", "DoRA, which keeps more for the backward pass than LoRA", "lora"),
    (r"\w*(?:rank_pattern|layers_to_transform|exclude_modules|target_parameters)", "uneven adapters", "lora"),
    (r"lora_\w+_kernel|use_unsloth\w*|unsloth_\w+|\w*tiled_mlp\w*", "kernels that keep fewer activations", ""),
    (r"(?:activation|layer)_offloading", "offloading to the host during the step", ""),
    (r"unfrozen_parameters|freeze_\w+|lisa_\w+|use_llama_pro", "training only some layers", ""),
    (r"\w*(?:galore|apollo|badam|adam_mini|muon)\w*|optim_target_modules", "another optimizer", "optimizer"),
    (r"optim_args", "optimizer options, which may add state", "optimizer"),
    (r"torch_compile\w*|deepcompile|compile", "compilation, which changes what is kept for the backward pass", ""),
    (r"\w*fp8\w*", "fp8 training", ""),
    (r"\w*(?:context|sequence|expert)_parallel\w*|\w*(?:cp|sp)_size", "sequence or expert parallelism", ""),
    (r"predict_with_generate|do_causal_lm_eval|generate_samples", "generation during evaluation", ""),
    (r"compute_accuracy|include_for_metrics", "predictions gathered on the GPU during evaluation", ""),
    (r"auto_find_batch_size", "a batch size that is searched for at run time", "batch_size"),
    (r"label_smoothing_factor", "label smoothing, which keeps another copy of the logits", "loss"),
    (r"num_labels|task_name|process_reward_model", "a classification head", ""),
    (r"(?:image|video|audio)_\w+|processor_type", "images, video or audio in the input", ""),
    (r"max_(?:source|target|input|output)_length", "source and target lengths of their own", "seq_len"),
    (r"use_cpu|no_cuda", "training on the CPU", ""),
)

# Parts of names that have to do with memory. An unknown setting with one of them is not waved through.
_SUSPECT = (
    r"activation|adapter|att(?:ention|n)|batch|bf16|bit|bucket|cache|checkpoint|cpu|cross_entropy|device|distill|draft"
    r"|dtype|ema|expert|float|fp16|fp32|freeze|fsdp|fus(?:e|ion)|gptq|gpu|kernel|layer|len(?:gth)?(?:_|$)|lora|mem|model"
    r"|mixture|moe|offload|optim|parallel|peft|precision|qat|quant|rank|recompute|replicate|shard|teacher|upcast|vocab|zero|^use_"
)


def account_for(section: Section, facts: Facts, harmless: str = "", *, all_suspect: bool = False) -> None:
    """`harmless` matches further whole names, which this kind of section alone has."""
    unread = []
    for key, value in section.unread():
        if is_off(value) or (value == 1 and value is not True and key.endswith(("_size", "_degree"))):
            continue
        if re.fullmatch(harmless, key[:100]):
            continue
        known = next((rule for rule in _UNMODELLED if re.fullmatch(rule[0], key[:100])), None)
        if known:
            facts.cannot_model(section, key, known[1], unless=known[2])
        elif re.fullmatch(_HARMLESS, key[:100]):
            continue
        elif all_suspect or re.search(_SUSPECT, key):
            facts.cannot_model(section, key, "a setting that gpuprobe does not read, and that may change memory")
        else:
            unread.append(key[:40])
    if unread:
        more = f" and {len(unread) - MOST_LISTED} more" if len(unread) > MOST_LISTED else ""
        file = os.path.basename(section.document.file)
        facts.note(f"not known, and taken not to change memory: {', '.join(unread[:MOST_LISTED])}{more} ({file})")
