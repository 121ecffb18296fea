"""A host that has a value for every metric."""

import msgspec

from gpuprobe.snapshot import Backend, Device, HostMemory, Lease, Limits, Process, Snapshot
from gpuprobe.units import GIB, KIB

NVIDIA = Device(
    uuid="GPU-a",
    index=0,
    name="NVIDIA A100-SXM4-80GB",
    vendor="nvidia",
    pci_bus_id="0000:3b:00.0",
    architecture="sm_80",
    driver_version="550.54.15",
    total_bytes=80 * GIB,
    free_bytes=50 * GIB,
    used_bytes=29 * GIB,
    reserved_bytes=GIB,
    leased_bytes=20 * GIB,
    unclaimed_bytes=10 * GIB,
    healthy=True,
    compute_mode="default",
    limits={
        "cuda": Limits(
            max_allocation_bytes=80 * GIB,
            max_work_group_size=1024,
            max_work_item_sizes=(1024, 1024, 64),
            local_memory_bytes=48 * KIB,
            uniform_work_groups=True,
            source="documented",
        )
    },
    processes=(
        Process(pid=11, used_bytes=4 * GIB, name="python", user="ada", slurm_job="77", utilization_ratio=0.5),
        Process(pid=12, used_bytes=6 * GIB, name="python", user="ada", slurm_job="77", utilization_ratio=0.25),
        Process(pid=13, used_bytes=20 * GIB, name="vllm", user="root", container="0123456789ab", pod="chat-0"),
    ),
    utilization_ratio=0.87,
    memory_utilization_ratio=0.07,
    temperature_celsius=61,
    power_watts=312.5,
    power_limit_watts=400,
    energy_joules=1234.567,
    clocks_hertz={"graphics": 1_400_000_000, "sm": 1_410_000_000, "memory": 1_593_000_000},
    throttle={"power": True, "thermal": False},
    ecc_errors={"corrected": 3, "uncorrected": 0},
    xid_errors={"31": 2},
    xid_times={"31": 1_699_999_990},
    last_xid=31,
    active_xid=31,
    conditions={"row_remap_failed": False},
    memory_temperature_celsius=70,
    encoder_utilization_ratio=0.05,
    decoder_utilization_ratio=0.06,
    activity_ratio={"tensor": 0.4},
    remapped_rows={"correctable": 2, "uncorrectable": 1},
    pcie_link_width=8,
    pcie_max_link_width=16,
    pcie_generation=4,
    pcie_replays=9,
    pcie_bytes_per_second={"transmit": 1000, "receive": 2000},
    interconnect="nvlink",
    interconnect_links={"up": 11, "down": 1},
    interconnect_errors={"crc": 0},
    interconnect_bytes={"transmit": GIB},
    interconnect_bytes_per_second={"transmit": 1_024_000_000, "receive": 2_048_000_000},
)
AMD = Device(
    uuid="AMD-b",
    index=1,
    name="AMD Instinct MI210",
    vendor="amd",
    pci_bus_id="0000:c1:00.0",
    architecture="gfx90a",
    total_bytes=64 * GIB,
    free_bytes=60 * GIB,
    used_bytes=4 * GIB,
    healthy=True,
    compute_mode="exclusive_process",
    reported_taken=False,
    clocks_hertz={"graphics": 1_700_000_000},
)
HOST = Snapshot(
    host="node-7",
    time=1_700_000_000.25,
    devices=(NVIDIA, AMD),
    cards=(Device(uuid="GPU-whole", index=2, name="NVIDIA H100", vendor="nvidia"),),
    backends=(
        Backend(name="nvml", state="up", last_success=1_700_000_000.25, poll_seconds=0.004),
        Backend(name="rocm", state="down", detail="no answer in 5 s"),
        Backend(name="amdgpu", state="skipped"),
        Backend(name="opencl", state="absent"),
    ),
    host_memory=HostMemory(available_bytes=400 * GIB, total_bytes=512 * GIB),
    leases=(Lease(uuid="GPU-a", leased_bytes=20 * GIB, unclaimed_bytes=10 * GIB),),
)


def host_with(*devices):
    return msgspec.structs.replace(HOST, devices=devices, cards=())


def saved(folder, snapshot=HOST):
    path = folder / "host.json"
    path.write_bytes(msgspec.json.encode(snapshot))
    return path
