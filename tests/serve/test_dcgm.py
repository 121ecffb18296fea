"""dcgm-exporter's names, from the daemon over the NVML stand-in."""

import pytest

from gpuprobe.serve.dcgm import DCGM_METRICS
from tests.rigs.nvml import LOST, mig_slice
from tests.serve.daemon import Daemon
from tests.support import eventually

DCGM = ("--interval", "50ms", "--timeout", "60s", "--backends", "nvml", "--compat", "dcgm")
TENSOR, XID = "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "DCGM_FI_DEV_XID_ERRORS"
# What the panels of dcgm-exporter's own dashboard query.
PANELS = [TENSOR, *(f"DCGM_FI_DEV_{name}" for name in ("GPU_TEMP", "POWER_USAGE", "SM_CLOCK", "GPU_UTIL", "FB_USED"))]


def test_a_card_with_gpm_has_every_name_and_an_older_one_all_but_the_profiles(nvml):
    nvml.set(0, gpm=80)
    with Daemon(*DCGM) as daemon:
        scrape = daemon.scrape_when(lambda scrape: scrape.find(TENSOR))
    lacking = [[metric.name for metric in DCGM_METRICS if not scrape.find(metric.name, gpu=gpu)] for gpu in "01"]
    profiles = ("SM_ACTIVE", "SM_OCCUPANCY", "PIPE_TENSOR_ACTIVE", "DRAM_ACTIVE")
    assert lacking == [[], [f"DCGM_FI_PROF_{name}" for name in profiles]]
    assert [each.value for each in scrape.find("DCGM_FI_PROF_PCIE_TX_BYTES")] == [4 * 2**20, 1000 * 1024]
    assert scrape.value(TENSOR) == scrape.value("activity_ratio", unit="tensor") == pytest.approx(0.16)


def test_under_mig_no_panel_is_empty_and_nothing_is_counted_twice(nvml):
    halves = [mig_slice(index, 40, gpu_instance=1, gpm=50, name="NVIDIA H100 MIG 2c.4g.40gb") for index in (0, 1)]
    nvml.set(0, gpm=30, slices=[*halves, mig_slice(2, gpm=10)])
    with Daemon(*DCGM) as daemon:
        scrape = daemon.scrape_when(lambda scrape: len(scrape.find(TENSOR)) == 2)
    assert [len(scrape.find(name, gpu="0", UUID=nvml.cards[0].uuid)) for name in PANELS] == [2, 1, 1, 1, 2, 2]
    assert scrape.value("DCGM_FI_DEV_GPU_UTIL", GPU_I_PROFILE="4g.40gb", GPU_I_ID="1") == 50
    assert scrape.value("utilization_ratio", uuid=mig_slice(2).uuid) == 0.1
    assert scrape.value("power_watts", gpu="0") == scrape.value("power_watts", uuid=nvml.cards[0].uuid) == 62


def test_an_xid_clears_when_the_card_recovers_and_each_change_is_logged(nvml):
    with Daemon(*DCGM) as daemon:
        daemon.scrape_when(lambda scrape: scrape.value(XID, gpu="0") == 0)
        nvml.raise_xid(0, 79)
        nvml.set(0, error=LOST)
        daemon.scrape_when(lambda scrape: scrape.value(XID, gpu="0") == 79 and not scrape.value("device_up", gpu="0"))
        nvml.set(0, error=0)
        assert daemon.scrape_when(lambda scrape: scrape.value(XID, gpu="0") == 0).value("xid_errors_total") == 1
        nvml.set(0, remap_pending=1)
        daemon.scrape_when(lambda scrape: scrape.value("device_condition", gpu="0", condition="row_remap_pending"))
        nvml.set_driver(crash=True)
        eventually(lambda: daemon.log.count("no longer listed") == 2)
        changes = [line.partition(f"{nvml.cards[0].uuid} ")[2].partition(":")[0] for line in daemon.log.splitlines()]
    assert list(filter(None, changes)) == ["cannot take work", "is healthy", "needs attention", "is no longer listed"]
