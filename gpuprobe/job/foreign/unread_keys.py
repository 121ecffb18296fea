"""The settings that no reader took. Each is a misspelling, harmless, unmodelled, or listed as unread."""

from __future__ import annotations

import difflib
import os
import re
from typing import NamedTuple

from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section, is_off, names_within
from gpuprobe.text import fold

MOST_LISTED = 12
# How alike a name must be to a known one, by difflib's ratio, to count as its misspelling. One wrong letter in nine
# passes, and `min_seq_length` for `max_seq_length` does not.
_ALIKE = 0.88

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
  | min_sample_len | create_new_adapter | bnb_4bit_(?:quant_type|quant_storage|compute_dtype) | quantization_type
"""


class _Unmodelled(NamedTuple):
    # A pattern for whole names.
    names: str
    what: str
    # The job key that replaces the setting.
    unless: str = ""
    # Whether it can only add to the need.
    adds: bool = False


_UNMODELLED = (
    _Unmodelled(
        r"(?:rl_)?beta|(?:dpo|kto|orpo|cpo|simpo|pref)_\w+|\w*ref_(?:model|log_probs)\w*|(?:un)?desirable_weight",
        "preference training, with its pairs or its reference model",
        adds=True,
    ),
    _Unmodelled(
        r"rl|trl|ppo_\w+|reward_\w+|num_generations|max_(?:prompt|completion)_len\w*|use_vllm|vllm\w*",
        "reward or reinforcement training, with its own heads, lengths or generation",
    ),
    _Unmodelled(
        r"\w*modules_to_save|additional_target|\w*trainable_token_indices",
        "layers trained in full beside LoRA",
        "lora",
        adds=True,
    ),
    _Unmodelled(r"\w*use_dora", "DoRA, which keeps more for the backward pass than LoRA", "lora", adds=True),
    _Unmodelled(r"\w*target_parameters", "adapters on the experts", "lora"),
    _Unmodelled(r"\w*(?:rank_pattern|layers_to_transform|exclude_modules)", "uneven adapters", "lora"),
    _Unmodelled(r"use_unsloth\w*|unsloth_\w+|\w*tiled_mlp\w*", "kernels that keep fewer activations"),
    _Unmodelled(r"(?:activation|layer)_offloading", "offloading to the host during the step"),
    _Unmodelled(r"unfrozen_parameters|freeze_\w+|lisa_\w+|use_llama_pro", "training only some layers"),
    _Unmodelled(r"\w*(?:galore|apollo|badam|adam_mini|muon)\w*|optim_target_modules", "another optimizer", "optimizer"),
    _Unmodelled(r"optim_args", "optimizer options, which may change its state", "optimizer"),
    _Unmodelled(r"torch_compile\w*|deepcompile|compile", "compilation, which changes what the backward pass keeps"),
    _Unmodelled(r"\w*fp8\w*", "fp8 training"),
    _Unmodelled(r"use_asft_loss", "a loss that needs a reference model", adds=True),
    _Unmodelled(r"qat", "simulated quantization, which keeps copies of the weights and inputs", adds=True),
    _Unmodelled(r"\w*(?:context|sequence|expert)_parallel\w*|\w*(?:cp|sp)_size", "sequence or expert parallelism"),
    _Unmodelled(r"dp_replicate_size", "sharding over only some of the GPUs", adds=True),
    _Unmodelled(r"predict_with_generate|do_causal_lm_eval|generate_samples", "generation in evaluation", adds=True),
    _Unmodelled(r"compute_accuracy|include_for_metrics", "predictions gathered on the GPU in evaluation", adds=True),
    _Unmodelled(r"auto_find_batch_size", "a batch size that is searched for at run time", "batch_size"),
    _Unmodelled(r"label_smoothing_factor|use_eaft(?:_loss)?", "a loss that copies the logits", "loss", adds=True),
    _Unmodelled(r"num_labels|task_name|process_reward_model", "a classification head"),
    _Unmodelled(r"(?:image|video|audio)_\w+|processor_type", "images, video or audio in the input"),
    _Unmodelled(r"max_(?:source|target|input|output)_length", "source and target lengths of their own", "seq_len"),
    _Unmodelled(r"(?:sage|flex|s2)_attention", "another attention kernel", "attention"),
    _Unmodelled(r"trainer_cls|cls_model_config", "another class of trainer or model"),
    _Unmodelled(r"use_cpu|no_cuda", "training on the CPU"),
)

# Parts of names that have to do with memory. An unknown setting with one of them is not waved through.
_SUSPECT = (
    r"activation|adapter|att(?:ention|n)|batch|bf16|bit|bucket|cache|checkpoint|cpu|cross_entropy|device|distill|draft"
    r"|dtype|ema|expert|float|fp16|fp32|freeze|fsdp|fus(?:e|ion)|gptq|gpu|kernel|layer|len(?:gth)?(?:_|$)|lora|mem|model"
    r"|mixture|moe|offload|optim|parallel|peft|precision|qat|quant|rank|recompute|replicate|shard|teacher|upcast|vocab|zero|^use_"
)


def may_change_memory(name: str) -> bool:
    return bool(re.search(_SUSPECT, name[:100]))


def account_for(section: Section, facts: Facts, harmless: str = "", *, all_suspect: bool = False) -> None:
    """`harmless` matches further whole names, which this kind of section alone has."""
    unread = []
    for key, value in section.unread():
        name = key[:100]
        if value is None or re.fullmatch(harmless, name):
            continue
        known = next((rule for rule in _UNMODELLED if re.fullmatch(rule.names, name)), None)
        # A misspelled `false` matters as much as any other value, since the default may be true.
        if not known and (meant := _misspelled(name, section)):
            raise section.error(key, f"unknown key; did you mean '{meant}'?")
        if is_off(value) or (value == 1 and value is not True and key.endswith(("_size", "_degree"))):
            continue
        if known:
            facts.cannot_model(section, key, known.what, unless=known.unless, adds=known.adds)
        elif re.fullmatch(_HARMLESS, name):
            continue
        elif all_suspect or any(map(may_change_memory, (key, *names_within(value)))):
            facts.cannot_model(section, key, "a setting that gpuprobe does not read, and that may change memory")
        else:
            unread.append(key[:40])
    if unread:
        more = f" and {len(unread) - MOST_LISTED} more" if len(unread) > MOST_LISTED else ""
        file = os.path.basename(section.document.file)
        facts.note(f"not known, and taken not to change memory: {', '.join(unread[:MOST_LISTED])}{more} ({file})")


def _misspelled(name: str, section: Section) -> str | None:
    """The key that a reader looked for, and that `name` is a slip of the hand for."""
    asked = {fold(key): key for key in sorted(section.asked)}
    typed = fold(name)
    swapped = [each for each in asked if len(typed) > 3 and sorted(each) == sorted(typed)]
    close = swapped or difflib.get_close_matches(typed, asked, n=1, cutoff=_ALIKE)
    return asked[close[0]] if close else None
