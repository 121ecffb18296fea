"""The GPU, task and node counts that `srun`, `sbatch` and `#SBATCH` lines ask for."""

from __future__ import annotations

import re
import shlex

from gpuprobe.errors import InputError
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Options, Words, whole_number, with_value
from gpuprobe.job.command.spec import Wrapper

# The options that take no value, or take one only after `=`, from srun(1) and sbatch(1).
_SWITCHES = frozenset(
    """bcast compress contiguous disable_status E exact exclusive get_user_env H h help hold I ignore_pbs immediate K k
    kill_on_bad_exit l label multi_prog nice no_allocate no_kill no_requeue O overcommit overlap oversubscribe parsable
    preserve_env propagate pty Q quiet quit_on_interrupt reboot requeue s spread_job test_only u unbuffered
    use_min_nodes V v verbose vv vvv W wait X x11 Z""".split()  # noqa: SIM905
)
_GRES = r"(?:^|,)(?:gres[:/])?gpu(?::[^:,]*[^\d:,][^:,]*)?(?::(\d+))?(?=,|$)"


def read_options(words: Words, program: str = "sbatch") -> Options:
    # sbatch's --wait is a switch, and srun's takes seconds.
    return Options(words, switches=_SWITCHES - {"W", "wait"} if program == "srun" else _SWITCHES)


def directives(script: str, file: str) -> Words:
    """The words of the `#SBATCH` lines that come before the script's first command, which are all that Slurm reads."""
    words: list[str] = []
    for number, line in enumerate(script.splitlines(), 1):
        if line.startswith("#SBATCH"):
            try:
                options = read_options(tuple(shlex.split(line.removeprefix("#SBATCH"), comments=True)))
                _counts(options)
            except (ValueError, InputError) as error:
                raise InputError(str(error), file=file, line=number) from None
            words += options.words
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return tuple(words)


def allocate(words: Words, context: Context) -> int:
    """Take these options as the job's allocation, and set the variables that Slurm would. Returns tasks a node."""
    context.slurm_options += words
    options = read_options(context.slurm_options)
    nodes, tasks, gpus = _counts(options)
    if options.flag("N", "nodes"):
        context.nodes = nodes
    context.allocated_gpus = gpus
    variables = {"NNODES": nodes, "JOB_NUM_NODES": nodes, "NTASKS": tasks * nodes, "NPROCS": tasks * nodes}
    variables |= {"NTASKS_PER_NODE": tasks, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 1, "JOBID": 1}
    variables |= {"GPUS_ON_NODE": gpus, "GPUS_PER_NODE": gpus} if gpus else {}
    texts = {
        "NODELIST": "localhost",
        "JOB_NODELIST": "localhost",
        "SUBMIT_DIR": context.get("SLURM_SUBMIT_DIR") or context.folder,
        "JOB_NAME": options.value("J", "job_name") or "job",
        "CPUS_PER_TASK": options.value("c", "cpus_per_task") or "1",
    }
    if array := re.match(r"\d+", options.value("a", "array") or ""):
        texts |= {"ARRAY_TASK_ID": array[0], "ARRAY_JOB_ID": "1"}
        context.notes.append(f"only task {array[0]} of the job array was sized")
    context.environ |= {f"SLURM_{name}": str(value) for name, value in (variables | texts).items()}
    return tasks


def srun(words: Words, context: Context) -> Words:
    options = read_options(words[1:], "srun")
    tasks = allocate(options.words, context)
    context.folder = context.absolute(options.value("D", "chdir") or ".")
    if tasks * (context.nodes or 1) > 1:
        context.launcher, context.processes = "srun", tasks
    context.wrappers.append(wrapper(words[:1], options.words))
    return options.rest


def wrapper(before: Words, options: Words, after: Words = ()) -> Wrapper:
    def recount(gpus: int, nodes: int) -> Words:
        return (*before, *_recounted(options, gpus, nodes, add_nodes=bool(after)), *after)

    return Wrapper((*before, *options, *after), recount, takes_line=bool(after))


def _counts(options: Options) -> tuple[int, int, int | None]:
    """Nodes, tasks on each node, and GPUs on each node."""
    nodes = whole_number((options.value("N", "nodes") or "1").partition("-")[0], "--nodes")
    last = options.flag("ntasks_per_node", "tasks_per_node", "n", "ntasks")
    tasks = whole_number(last.value or "", last.name) if last else 1
    if last and "node" not in last.name:
        tasks = -(-tasks // nodes)
    gres = re.search(_GRES, options.value("gres") or "")
    if gres:
        return nodes, tasks, int(gres[1] or 1)
    for names, times, over in ((("gpus_per_node",), 1, 1), (("G", "gpus"), 1, nodes), (("gpus_per_task",), tasks, 1)):
        if (flag := options.flag(*names)) and (count := (flag.value or "").rpartition(":")[2]) != "0":
            return nodes, tasks, -(-whole_number(count, flag.name) * times // over)
    return nodes, tasks, None


def _recounted(words: Words, gpus: int, nodes: int, *, add_nodes: bool) -> Words:
    options = read_options(words)
    _, tasks, had = _counts(options)
    tasks = gpus if tasks > 1 or (options.flag("gpus_per_task") and had == 1) else 1
    counts = {
        ("N", "nodes"): nodes,
        ("gpus_per_node",): gpus,
        ("G", "gpus"): gpus * nodes,
        ("gpus_per_task",): gpus // tasks,
        ("ntasks_per_node", "tasks_per_node"): tasks,
        ("n", "ntasks"): tasks * nodes,
    }
    for names, count in counts.items():
        if flag := options.flag(*names):
            words = with_value(words, flag, re.sub(r"[\d-]+$", str(count), flag.value or ""))
    if flag := options.flag("gres"):
        resized = re.sub(_GRES, lambda found: re.sub(r"(:\d+)?$", f":{gpus}", found[0], count=1), flag.value or "")
        words = with_value(words, flag, resized)
    return (*words, f"--nodes={nodes}") if add_nodes and nodes > 1 and not options.flag("N", "nodes") else words
