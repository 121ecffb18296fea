"""Metrics that `evaluate` would download. Those that run no model take no GPU memory, and get plausible scores.

https://github.com/huggingface/evaluate/tree/v0.4.6/metrics
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ..guesses import guess
from ..imports import after_import
from ..plausible import FLOAT
from ..session import Session
from .patching import replaces

# Metric -> the keys of its result. One with none gives a bare number.
_RESULTS = {
    **dict.fromkeys(("wer", "cer"), ""),
    **dict.fromkeys(("sacrebleu", "chrf", "ter"), "score"),
    **dict.fromkeys(("glue", "super_glue"), "accuracy f1 pearson spearmanr matthews_correlation"),
    **{name: name for name in ("accuracy", "f1", "precision", "recall", "roc_auc", "matthews_correlation")},
    **{name: name for name in ("mse", "mae", "pearsonr", "spearmanr", "bleu", "meteor", "exact_match")},
    "xnli": "accuracy",
    "rouge": "rouge1 rouge2 rougeL rougeLsum",
    "seqeval": "overall_precision overall_recall overall_f1 overall_accuracy",
    "squad": "exact_match f1",
    "squad_v2": "exact f1",
}


class _Metric:
    def __init__(self, name: str) -> None:
        self.name = name

    def add(self, *_: Any, **__: Any) -> None:
        pass

    add_batch = add

    def compute(self, *_: Any, **__: Any) -> Any:
        return dict.fromkeys(_RESULTS[self.name].split(), guess(FLOAT)) or guess(FLOAT)


def install(session: Session) -> None:
    after_import("evaluate.loading", lambda module: replaces(module, "load")(partial(_load, session)))


def _load(session: Session, load: Any, path: str, *args: Any, **options: Any) -> Any:
    try:
        return load(path, *args, **options)
    except OSError:
        if path not in _RESULTS:
            raise
    session.assume(f"the metric {path} is not downloaded, so it was given a plausible score")
    return _Metric(path)
