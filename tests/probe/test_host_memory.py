"""The RAM left to a job, under made-up cgroups."""

from pathlib import Path

import pytest

from gpuprobe.probe.host_memory import own_memory
from gpuprobe.units import MIB
from tests.probe.helpers import seen_in
from tests.rigs.rocm import RocmRig


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "12"},
        {"SLURM_MEM_PER_CPU": "3", "SLURM_CPUS_ON_NODE": "4"},
        {"SLURM_MEM_PER_GPU": "6", "SLURM_GPUS_ON_NODE": "2", "SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "x"},
    ],
)
def test_slurms_limit_counts(use_env, variables):
    use_env(variables)
    memory = own_memory()
    assert (memory.available_bytes, memory.total_bytes, memory.limited_by) == (12 * MIB, 12 * MIB, "its Slurm job")


def test_a_cgroup_above_ours_counts_and_its_cached_files_do_not(tmp_path):
    rig = RocmRig(tmp_path, 0)
    stat = f"anon 1\ninactive_file {20 * MIB}\ntotal_inactive_file {20 * MIB}\n"
    first_version = ":memory:" in Path("/proc/self/cgroup").read_text()
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if first_version else ("memory.max", "memory.current")
    folder = rig.root / "fs/cgroup" / ("memory" if first_version else "")
    folder.mkdir(parents=True)
    for name, value in zip((*names, "memory.stat"), (100 * MIB, 50 * MIB, stat), strict=True):
        (folder / name).write_text(str(value))
    memory = seen_in(rig, "--backends", "amdgpu").host_memory
    assert (memory.available_bytes, memory.total_bytes, memory.limited_by) == (70 * MIB, 100 * MIB, "its cgroup")
