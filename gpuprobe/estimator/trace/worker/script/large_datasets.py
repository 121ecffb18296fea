"""Prepares only a sample of a large Hugging Face dataset, since tokenizing all of it could take hours.

The sample holds the longest rows, and the result is repeated to the length that the whole would have had.
"""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from .imports import after_import
from .session import Session

_MOST_ROWS = 20_000
_SPREAD_ROWS, _LONGEST_ROWS = 4_000, 1_000
# Allowance: the row with the most characters need not be the one with the most tokens.
_SAMPLE_ERROR = 0.05
_ASSUMPTION = "a sample of the dataset, with its longest rows, was prepared and repeated in the place of the whole"


def install(session: Session) -> None:
    after_import("datasets.arrow_dataset", partial(_sample_first, session))


def _sample_first(session: Session, module: Any) -> None:
    def on_sample(method: Any) -> Any:
        @wraps(method)
        def sampled(dataset: Any, *args: Any, **kwargs: Any) -> Any:
            if len(dataset) <= _MOST_ROWS:
                return method(dataset, *args, **kwargs)
            import numpy

            session.assume(_ASSUMPTION, error=_SAMPLE_ERROR)
            spread = numpy.linspace(0, len(dataset) - 1, _SPREAD_ROWS, dtype=int)
            longest = numpy.argsort(_row_lengths(dataset))[-_LONGEST_ROWS:]
            sample = dataset.select(numpy.union1d(spread, longest), keep_in_memory=True)
            result = method(sample, *args, **kwargs)
            rows = numpy.arange(len(result) * len(dataset) // len(sample)) % max(1, len(result))
            return result.select(rows, keep_in_memory=True)

        return sampled

    module.Dataset.map, module.Dataset.filter = on_sample(module.Dataset.map), on_sample(module.Dataset.filter)


def _row_lengths(dataset: Any) -> Any:
    """The characters and list items in each row, from Arrow's offsets alone."""
    import numpy

    lengths = numpy.zeros(dataset.data.num_rows, dtype=int)
    for column in dataset.data.columns:
        if column.num_chunks:
            lengths += numpy.concatenate([_lengths(chunk) for chunk in column.chunks])
    return lengths if dataset._indices is None else lengths[dataset._indices.column(0).to_numpy()]


def _lengths(array: Any) -> Any:
    import numpy
    from pyarrow import compute, types  # type: ignore[import-not-found, unused-ignore]

    kind = array.type
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.binary_length(array).fill_null(0).to_numpy()
    if types.is_struct(kind):
        return sum(map(_lengths, array.flatten()), numpy.zeros(len(array), dtype=int))
    if not (types.is_list(kind) or types.is_large_list(kind)):
        return numpy.zeros(len(array), dtype=int)
    counts = compute.list_value_length(array).fill_null(0).to_numpy()
    if types.is_primitive(kind.value_type):
        return counts
    # Such as a conversation, whose length is in its messages.
    totals = numpy.concatenate([[0], numpy.cumsum(_lengths(array.flatten()))])
    return numpy.diff(totals[numpy.concatenate([[0], numpy.cumsum(counts)])])
