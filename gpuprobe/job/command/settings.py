"""The flags that training scripts commonly use for the job's keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from gpuprobe.job.command.flags import Flag, flags_in, plain_name
from gpuprobe.text import fold

T = TypeVar("T")

# Job key -> names, the most specific first. Case and separators do not count, nor does a section as in `data.`.
SPELLINGS: dict[str, Sequence[str]] = {
    "batch_size": """per_device_train_batch_size per_gpu_train_batch_size micro_batch_size micro_train_batch_size
        train_micro_batch_size_per_gpu per_device_batch_size device_batch_size batch_size_per_gpu per_gpu_batch_size
        batch_size_per_device batch_gpu local_batch_size samples_per_gpu train_batch_size batch_size_train train_bs
        batch_size minibatch_size mbs bsz bs batch b""".split(),  # noqa: SIM905
    "eval_batch_size": """per_device_eval_batch_size per_gpu_eval_batch_size eval_batch_size val_batch_size
        valid_batch_size validation_batch_size test_batch_size batch_size_eval batch_size_val""".split(),  # noqa: SIM905
    "gradient_accumulation": """gradient_accumulation_steps gradient_accumulation grad_accumulation_steps
        grad_accum_steps grad_acc_steps grad_accum accumulate_grad_batches accumulation_steps accum_steps accum_iter
        accum_freq update_freq""".split(),  # noqa: SIM905
    "seq_len": """max_seq_length max_seq_len max_sequence_length sequence_length sequence_len seq_length seq_len
        cutoff_len model_max_length block_size context_length max_source_length max_length max_len bptt""".split(),  # noqa: SIM905
}
_EVALUATION_SECTIONS = ("val", "eval", "test")


def best_named(key: str, candidates: Iterable[tuple[str, T]]) -> T | None:
    """Of pairs of a flag's name and a value, the last value whose name is the best spelling of a job key."""
    ranks = {fold(name): rank for rank, name in enumerate(SPELLINGS[key])}
    best: tuple[int, T] | None = None
    for name, value in candidates:
        section, _, last = plain_name(name).rpartition(".")
        rank = ranks.get(fold(last))
        if rank is None or (key != "eval_batch_size" and any(word in section for word in _EVALUATION_SECTIONS)):
            continue
        if best is None or rank <= best[0]:
            best = rank, value
    return best[1] if best else None


def setting_flag(arguments: Sequence[str], key: str) -> Flag | None:
    """The argument that gives a job key a whole number."""
    numbers = (flag for flag in flags_in(arguments) if (flag.value or "").isdecimal() and len(flag.value or "") < 10)
    return best_named(key, ((flag.name, flag) for flag in numbers if int(flag.value or 0)))
