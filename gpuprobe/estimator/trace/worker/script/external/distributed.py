"""Rank 0 on a fake process group. DDP, FSDP and tensor parallelism run their own code, and collectives move no data."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..imports import after_import
from ..session import Session
from .patching import replaces
from .sharding import COMMUNICATION


def install(session: Session) -> None:
    if not dist.is_available():
        return
    _fake_groups(session)
    _fake_objects()
    _follow_reductions(session.device)
    _follow_reducer(session.device)
    _notice_unlike_ranks(session)
    # Its kernels exist only for CUDA. It keeps what batch norm keeps, and a few numbers for each channel.
    torch.nn.modules.batchnorm.sync_batch_norm = SimpleNamespace(
        apply=lambda x, weight, bias, mean, variance, eps, momentum, *_: torch.nn.functional.batch_norm(
            x, mean, variance, weight, bias, True, momentum, eps
        )
    )


def _fake_groups(session: Session) -> None:
    c10d = dist.distributed_c10d
    replaces(c10d, "is_nccl_available", dist)(lambda _: True)
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    replaces(c10d, "monitored_barrier", dist)(lambda *_, **__: None)
    replaces(c10d, "_store_based_barrier")(lambda *_, **__: None)

    class _LocalStore(dist.HashStore):  # type: ignore[misc]
        """A store that does not wait for the other ranks."""

        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__()

    for name in ("TCPStore", "FileStore"):
        setattr(dist, name, _LocalStore)

    @replaces(c10d, "rendezvous", dist)
    def _(_meet: Any, url: str, rank: int = -1, world_size: int = -1, **__: Any) -> Iterator[tuple[Any, int, int]]:
        named = re.search(r"world_size=(\d+)", url)
        size = world_size if world_size > 0 else named[1] if named else os.environ.get("WORLD_SIZE")
        if size is None:
            raise ValueError("torch.distributed needs WORLD_SIZE, which is not set; start the script with torchrun")
        yield dist.HashStore(), max(rank, 0), int(size)

    @replaces(c10d, "init_process_group", dist)
    def _(init: Any, backend: Any = None, *args: Any, **options: Any) -> None:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

        for option in ("device_id", "pg_options"):
            options.pop(option, None)
        init("nccl" if backend in (None, "undefined", "mpi") else backend, *args, **options)
        session.request["world_size"] = size = dist.get_world_size()
        if size > 1:
            session.assume(f"rank 0 of {size} was traced, and the others are taken to need no more")

    @replaces(c10d, "_new_process_group_helper")
    def _(create: Any, size: int, rank: Any, ranks: Any, backend: Any, *args: Any, **options: Any) -> Any:
        kept = {
            name: value for name, value in options.items() if name not in ("backend_options", "pg_options", "device_id")
        }
        # A device mesh starts the default group without naming a backend.
        backend = dist.Backend("nccl") if backend == "undefined" else backend
        group, store = create(size, rank, ranks, dist.Backend("fake"), *args, **kept)
        if store is not None:
            # Scripts and libraries choose their code by the backend's name.
            c10d._world.pg_map[group] = backend, store
            if "nccl" in backend and (size > 1 or not ranks):
                session.communicators.append(size)
        return group, store


def _follow_reductions(device: Any) -> None:
    """The fake backend's all-reduce has no result, which DDP and its hooks wait for."""

    def all_reduce(tensors: Any, *_: Any) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(tensors)
        return tensors, torch._C._distributed_c10d._create_work_from_future(future).boxed()

    device.rules["c10d::allreduce_"] = all_reduce

    @replaces(dist, "all_reduce")
    def _(reduce: Any, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Counts of samples and of ranks are summed, and then checked or used as sizes.
        if op == dist.ReduceOp.SUM and tensor.dtype != torch.bool and device.known(tensor):
            tensor.detach().mul_(max(1, dist.get_world_size(group)))
        return reduce(tensor, op, group, *args, **kwargs)


def _fake_objects() -> None:
    """Every rank is taken to have what this one has."""
    c10d = dist.distributed_c10d

    def gather(gathered: Any, own: Any) -> None:
        if gathered is not None:
            gathered[:] = [own, *(copy.copy(own) for _ in gathered[1:])]

    def scatter(
        _: Any, scatter_object_output_list: Any, scatter_object_input_list: Any = None, *__: Any, **___: Any
    ) -> None:
        scatter_object_output_list[:1] = (scatter_object_input_list or [None])[:1]

    replaces(c10d, "all_gather_object", dist)(lambda _, object_list, obj, *__, **___: gather(object_list, obj))
    replaces(c10d, "gather_object", dist)(
        lambda _, obj, object_gather_list=None, *__, **___: gather(object_gather_list, obj)
    )
    replaces(c10d, "broadcast_object_list", dist)(lambda *_, **__: None)
    replaces(c10d, "scatter_object_list", dist)(scatter)


def _follow_reducer(device: Any) -> None:
    """DDP's reducer is C++, which sees the parameters on the CPU and so would make its buckets on the host."""

    @contextmanager
    def beside(parameters: Any) -> Iterator[None]:
        before = device.call.arguments, device.ledger.part
        device.call.arguments, device.ledger.part = parameters, COMMUNICATION
        try:
            yield
        finally:
            device.call.arguments, device.ledger.part = before

    firsts: dict[int, Any] = {}
    replaces(dist, "_verify_params_across_processes")(lambda *_, **__: None)

    @replaces(dist.Reducer, "__init__")
    def _(init: Any, reducer: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
        # A tensor on the model's GPU that does not keep the model alive.
        firsts[id(reducer)] = [parameters[0].new_empty(1)]
        with beside(firsts[id(reducer)]):
            init(reducer, parameters, *args, **kwargs)

    @replaces(dist.Reducer, "_rebuild_buckets")
    def _(rebuild: Any, reducer: Any) -> Any:
        with beside(firsts[id(reducer)]):
            return rebuild(reducer)


def _notice_unlike_ranks(session: Session) -> None:
    def noticed(call: Any, *args: Any, **kwargs: Any) -> Any:
        session.leave_out("the other ranks, which hold other parts of the model than rank 0", only_adds=True)
        return call(*args, **kwargs)

    for name in ("send", "recv"):
        replaces(dist, name)(noticed)
    after_import(
        "torch.distributed.pipelining.stage", lambda module: replaces(module._PipelineStageBase, "__init__")(noticed)
    )
