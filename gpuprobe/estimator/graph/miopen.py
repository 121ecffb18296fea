"""What MIOpen allocates for itself, outside any framework's pool."""

from __future__ import annotations

from gpuprobe.estimator.graph.usage import GraphJob

_SEARCHES_IN_PLACE_SINCE = (2,)


def search_buffer(run: GraphJob) -> dict[str, int]:
    """While it times a convolution's algorithms, MIOpen 1 writes each result to a copy of its own."""
    if not run.plan.before("miopen", _SEARCHES_IN_PLACE_SINCE):
        return {}
    sizes = []
    for op in run.model.graph.ops:
        if op.kind in ("conv", "deconv"):
            sizes += [tensor.nbytes for tensor in op.outputs + op.inputs * run.training]
            sizes += [weight.nbytes for weight in op.weights * run.training]
    return {"MIOpen's search buffer": max(sizes)} if sizes else {}
