import pytest

from gpuprobe.admit.context import context_bytes, context_error_bytes
from gpuprobe.footprint import Footprint
from gpuprobe.snapshot import Device
from gpuprobe.units import MIB


def card(name, architecture, vendor="nvidia", **fields):
    return Device(uuid="GPU-0", index=0, name=name, vendor=vendor, architecture=architecture, **fields)


def context_mib(device, runtime="cuda", framework="pytorch", method="trace", **versions):
    footprint = Footprint(method=method, framework=framework, versions=versions, breakdown={})
    return sum(context_bytes(footprint, device, runtime).values()) / MIB


A100 = card("NVIDIA A100-SXM4-80GB", "sm_80")


@pytest.mark.parametrize(
    ("name", "architecture", "reported"), [("GTX 1080", "sm_61", 721), ("RTX 3090", "sm_86", 1687)]
)
def test_the_stated_error_covers_reports_that_no_figure_was_taken_from(name, architecture, reported):
    """From https://github.com/pytorch/pytorch/issues/55277."""
    device = card(name, architecture)
    footprint = Footprint(method="trace", framework="pytorch", versions={"torch": "1.8"}, breakdown={})
    error = context_error_bytes(footprint, device, "cuda") / MIB
    assert abs(context_mib(device, torch="1.8") - reported) < error < reported / 3


def test_each_vendor_has_its_own_context_and_none_is_charged_cudas():
    radeon, other = card("RX 7900 XTX", "gfx1100", "amd"), card("Mali", None, "arm")
    assert context_mib(radeon, "hip", torch="1.8") == context_mib(radeon, "hip") > context_mib(radeon, "opencl")
    assert context_mib(other, "opencl") < context_mib(A100, "opencl") < context_mib(A100)


def test_newer_stacks_load_fewer_kernels():
    eager, cuda_11 = context_mib(A100, torch="1.12", cuda="11.3"), context_mib(A100, torch="2.1.1", cuda="11.8")
    assert eager > cuda_11 > context_mib(A100, torch="2.4.0+cu121") == context_mib(A100)


def test_smaller_parts_and_slices_hold_less():
    sizes = [context_mib(card(f"GeForce RTX {model}", "sm_86")) for model in ("3060", "3060 Ti", "3090")]
    assert sizes[0] < sizes[1] < sizes[2]
    assert context_mib(card("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "sm_80")) < context_mib(A100) / 2


def test_hopper_adds_cublas_workspace_for_pytorch_only():
    h100 = card("H100", "sm_90")
    assert context_mib(h100) - context_mib(h100, framework="jax") == pytest.approx(24, abs=1)


def test_a_declared_need_and_a_cpu_get_nothing():
    assert context_mib(A100, method="declared") == 0
    assert context_mib(card("cpu", None, "intel", type="cpu"), "opencl") == 0


@pytest.mark.parametrize("architecture", [None, "", "sm_20", "sm_999", "gfx1201", "nonsense"])
@pytest.mark.parametrize("runtime", ["cuda", "hip", "opencl"])
def test_an_unknown_card_still_pays_for_a_context(architecture, runtime):
    assert 50 < context_mib(card("?", architecture), runtime) < 2048


def test_pytorchs_blas_workspaces_come_on_top_of_the_hip_allowance():
    radeon = card("RX 7900 XTX", "gfx1100", "amd")
    training = Footprint(method="config", framework="pytorch", trainable_parameters=1, breakdown={})
    extra = context_bytes(training, radeon, "hip")["context"] / MIB - context_mib(radeon, "hip", framework="jax")
    assert extra == pytest.approx(2 * (32 + 76 - 8.125), abs=1)


def test_a_small_card_of_no_known_name_is_not_charged_for_its_architectures_largest():
    small, large = (card("generic", "sm_89", total_bytes=gib * 1024 * MIB) for gib in (4, 48))
    assert context_mib(small, framework="darknet") == context_mib(small, framework="jax") < context_mib(large) / 2
