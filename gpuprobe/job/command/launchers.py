"""torchrun, DeepSpeed's launcher and mpirun: how many processes each starts, and what it starts."""

from __future__ import annotations

import os
import re

from gpuprobe.job.command.context import Context
from gpuprobe.job.command.environments import implied_python
from gpuprobe.job.command.flags import Options, Words, whole_number, with_value
from gpuprobe.job.command.spec import Wrapper
from gpuprobe.job.command.wrappers import resized_list
from gpuprobe.text import read_text
from gpuprobe.units import MIB

# A shell script's count of the GPUs that it finds, as from `nvidia-smi -L | wc -l`. torchrun has the same word.
EVERY_GPU = "gpu"

# https://github.com/pytorch/pytorch/blob/v2.9.0/torch/distributed/run.py
_TORCHRUN_SWITCHES = ("standalone", "m", "module", "no_python", "run_path", "use_env", "virtual_local_rank")
# https://github.com/deepspeedai/DeepSpeed/blob/v0.18.0/deepspeed/launcher/runner.py
_DEEPSPEED_SWITCHES = (
    "module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "elastic_training",
    "bind_cores_to_rank", "quiet", "q",
)  # fmt: skip
_MPI_VALUED = (
    "n", "np", "c", "N", "npernode", "ppn", "H", "host", "hosts", "hostfile", "machinefile", "f", "x", "bind_to",
    "map_by", "rank_by", "wdir", "prefix", "output_filename",
)  # fmt: skip


def launched(options: Options, context: Context) -> Words:
    """The words that a launcher runs, given its `--module` and `--no-python`."""
    if options.flag("no_python") or not options.rest:
        return options.rest
    return implied_python(context, *(("-m",) if options.flag("m", "module") else ()), *options.rest)


def torchrun(lead: Words, words: Words, context: Context, *, legacy: bool = False) -> Words:
    options = Options(words, switches=_TORCHRUN_SWITCHES)
    count = options.value("nproc_per_node", "nproc") or context.get("PET_NPROC_PER_NODE") or "1"
    context.launcher = "torch.distributed.launch" if legacy else "torchrun"
    context.all_gpus = count in (EVERY_GPU, "auto")
    context.processes = None if context.all_gpus else whole_number(count, "--nproc-per-node")
    # An elastic job may run on its fewest nodes, where each shard is largest.
    nodes = options.value("nnodes", "nnode") or context.get("PET_NNODES")
    context.nodes = whole_number(nodes.partition(":")[0], "--nnodes") if nodes else None
    context.passes_local_rank = legacy and not options.flag("use_env")

    def recount(gpus: int, nodes: int) -> Words:
        changed = options.changed(("--nproc-per-node", "nproc"), gpus)
        if nodes > 1 or options.flag("nnodes", "nnode"):
            changed = Options(changed, switches=_TORCHRUN_SWITCHES).changed(("--nnodes", "nnode"), nodes)
        return (*lead, *changed)

    context.wrappers.append(Wrapper((*lead, *options.words), recount))
    return launched(options, context)


def deepspeed(lead: Words, words: Words, context: Context) -> Words:
    options = Options(words, switches=_DEEPSPEED_SWITCHES)
    context.launcher = "deepspeed"
    context.passes_local_rank = not options.flag("no_local_rank")
    count, nodes, include = (
        None if (value := options.value(*names)) in ("-1", "") else value
        for names in (("num_gpus", "num_accelerators"), ("num_nodes",), ("include", "i"))
    )
    context.ignores_visible_devices = bool(count or nodes or include or options.value("exclude", "e"))
    slots = _slots(include, options.value("hostfile", "H"), context)
    context.processes = (
        whole_number(count, "--num_gpus") if count and count != EVERY_GPU else max(slots, default=0) or None
    )
    context.nodes = whole_number(nodes, "--num_nodes") if nodes else len(slots) or None
    context.all_gpus = context.processes is None

    def recount(gpus: int, nodes: int) -> Words:
        if include and (flag := options.flag("include", "i")):
            hosts = (host.partition(":") for host in include.split("@")[:nodes])
            listed = "@".join(f"{host}:{resized_list(indices, gpus)}" for host, _, indices in hosts)
            return (*lead, *with_value(options.words, flag, listed))
        changed = options.changed(("--num_gpus", "num_accelerators"), gpus)
        if nodes > 1 or options.flag("num_nodes"):
            changed = Options(changed, switches=_DEEPSPEED_SWITCHES).changed(("--num_nodes",), nodes)
        return (*lead, *changed)

    context.wrappers.append(Wrapper((*lead, *options.words), recount))
    return launched(options, context)


def _slots(include: str | None, hostfile: str | None, context: Context) -> list[int]:
    """The GPUs that DeepSpeed is to use on each host, with 0 for all that the host has."""
    if include:
        return [len(re.findall(r"\d+", host.partition(":")[2])) for host in include.split("@")]
    if hostfile and os.path.isfile(path := context.absolute(hostfile)):
        context.read.append(path)
        return [int(slots) for slots in re.findall(r"(?m)^\s*[^#\s]\S*\s+slots=(\d{1,6})", read_text(path, MIB))]
    return []


def mpirun(words: Words, context: Context) -> Words:
    # `-mca name value` takes two words, which no other option does.
    kept = [word for at, word in enumerate(words) if not {"-mca", "--mca"} & set(words[max(at - 2, 0) : at + 1])]
    options = Options(kept[1:], valued=_MPI_VALUED)
    own = words[: len(words) - len(options.rest)]
    context.environ |= dict(word.split("=", 1) for word in options.values("x") if "=" in word)
    total, each = options.count("n", "np", "c"), options.count("N", "npernode", "ppn")
    hosts = {host.partition(":")[0] for host in (options.value("H", "host", "hosts") or "").split(",")}
    nodes = max(1, total // each) if total and each else len(hosts)
    context.launcher, context.nodes = "mpirun", nodes
    context.processes = each or (total and -(-total // nodes))
    context.all_gpus = context.processes is None
    context.wrappers.append(Wrapper(own))
    return options.rest
