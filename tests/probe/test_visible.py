import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuprobe.backends.amd import CUDA, HIP, ORDINAL, ROCR
from gpuprobe.backends.registry import VARIABLES
from gpuprobe.probe.limits import documented_limits
from gpuprobe.probe.visible import export_variables, visible_devices
from gpuprobe.snapshot import Device, Limits


def gpu(vendor, index, uuid, **values):
    limits = documented_limits(vendor, None, 2**34)
    return Device(**{"uuid": uuid, "index": index, "name": "card", "vendor": vendor, "limits": limits} | values)


NVIDIA = [gpu("nvidia", index, uuid) for index, uuid in enumerate(["GPU-aa11", "GPU-aa22", "GPU-bb33"])]
AMD = [gpu("amd", 3 + position, f"GPU-{0xF0 + position:016x}") for position in range(3)]
CPU = gpu("amd", 6, "CL-1", type="cpu", limits={"opencl": Limits(source="PoCL")})
HOST = [*NVIDIA, *AMD, CPU]


def indices(runtime, environ, devices=HOST):
    return [device.index for device in visible_devices(devices, runtime, environ).devices]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("", []),
        ("2,0", [2, 0]),
        (" 2 , 0 ,", [2, 0]),
        ("0,7,1", [0]),
        ("1,-1,0", [1]),
        ("1,,0", [1]),
        ("1gpu,2", [1, 2]),
        ("0,1,0", []),
        ("NoDevFiles", []),
        ("GPU-b,GPU-aa2", [2, 1]),
        ("GPU-b,GPU-aa,GPU-aa11", [2]),
        ("GPU-b,0", [2]),
        ("9" * 5000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_cuda(value, shown):
    assert indices("cuda", {CUDA: value}) == shown
    assert bool(visible_devices(HOST, "cuda", {CUDA: value}).note)


@pytest.mark.parametrize(
    ("environ", "certain"),
    [
        ({}, False),
        ({CUDA: "0"}, False),
        ({CUDA: "GPU-b"}, True),
        ({CUDA: "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, True),
    ],
)
def test_unlike_cards_have_a_certain_order_only_by_uuid_or_bus(environ, certain):
    mixed = [replace(NVIDIA[0], name="slower"), *NVIDIA[1:]]
    assert visible_devices(mixed, "cuda", environ).order_certain is certain
    assert visible_devices(NVIDIA, "cuda", environ).order_certain


def test_cuda_counts_only_the_cards_that_it_may_open_in_bus_order():
    cards = [replace(NVIDIA[1], pci_bus_id="0000:b0:00.0"), replace(NVIDIA[2], pci_bus_id="0000:1a:00.0")]
    assert indices("cuda", {CUDA: "0"}, cards) == [2]


def test_a_slice_comes_before_whole_cards_and_is_certain_only_by_its_uuid():
    slices = [gpu("nvidia", 1, f"MIG-{name}", parent_uuid="GPU-cc") for name in "xy"]
    host = [NVIDIA[0], *slices]
    assert visible_devices(host, "cuda", {})[:2] == ((*slices, NVIDIA[0]), False)
    assert visible_devices(host, "cuda", {CUDA: "1"})[:2] == (tuple(slices), False)
    assert visible_devices(host, "cuda", {CUDA: "MIG-y"})[:2] == ((slices[1],), True)


@pytest.mark.parametrize(
    ("environ", "shown"),
    [
        ({}, [3, 4, 5]),
        ({ROCR: "2,1", HIP: "1"}, [4]),
        ({ROCR: "2", HIP: "2"}, []),
        ({CUDA: "1"}, [4]),
        ({CUDA: "1", HIP: "2"}, [5]),
        ({ROCR: f"{AMD[2].uuid},0"}, [5, 3]),
        ({ROCR: ""}, []),
        ({HIP: "1,x,0"}, [4]),
        ({HIP: "1, 0"}, [4]),
        ({ORDINAL: "1"}, [3, 4, 5]),
    ],
)
def test_hip(environ, shown):
    assert indices("hip", environ) == shown


def test_opencl_obeys_each_vendors_variables_and_puts_the_cpu_last():
    assert indices("opencl", {CUDA: "1", ROCR: "1,2", ORDINAL: "1", HIP: "0"}) == [1, 5, 6]
    assert not visible_devices(HOST, "opencl", {}).order_certain
    assert indices("opencl", {}, [CPU, replace(NVIDIA[0], limits={}), NVIDIA[1]]) == [1, 6]


@given(st.data(), st.dictionaries(st.sampled_from(VARIABLES), st.text("012,-GPUab ", max_size=8)))
def test_exported_variables_show_just_the_chosen_whatever_was_inherited(data, inherited):
    partition = gpu("amd", 7, f"GPU-{7:016x}-p1", parent_uuid=f"GPU-{7:016x}")
    nvidia = data.draw(st.sampled_from([NVIDIA, ON_BUS]))
    host = [*nvidia, *AMD, CPU, partition]
    runtime, kind = data.draw(
        st.sampled_from([("cuda", nvidia), ("hip", [*AMD, partition]), ("opencl", AMD), ("opencl", nvidia)])
    )
    chosen = data.draw(st.lists(st.sampled_from(kind), min_size=1, unique_by=lambda device: device.uuid))
    assert set(indices(runtime, inherited, host)) <= set(range(8))
    shown = visible_devices(host, runtime, inherited | export_variables(chosen, host, runtime))
    assert [device for device in shown.devices if device is not CPU] == chosen
    assert shown.order_certain


ON_BUS = [replace(card, pci_bus_id=f"0000:{bus}:00.0") for card, bus in zip(NVIDIA, ("b0", "1a", "3b"), strict=True)]


def test_whole_cards_are_exported_by_their_place_on_the_bus():
    assert export_variables(ON_BUS[:2], ON_BUS, "cuda") == {CUDA: "2,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    # CUDA does not number a card that this process may not open.
    assert export_variables(ON_BUS[2:], ON_BUS[::2], "cuda")[CUDA] == "0"


@pytest.mark.parametrize("doubt", [{"up": False}, {"pci_bus_id": None}, {"parent_uuid": "GPU-cc"}])
def test_uuids_are_exported_where_an_index_is_in_doubt(doubt):
    assert export_variables(ON_BUS[:1], [*ON_BUS[:2], replace(ON_BUS[2], **doubt)], "cuda") == {CUDA: "GPU-aa11"}


def test_a_jetson_is_found_under_our_own_export_and_under_cudas_name_for_it():
    jetson = gpu("nvidia", 0, "a6e9d0f2-5b1c-5e2a-8c3d-0123456789ab")
    for environ in (export_variables([jetson], [jetson], "cuda"), {CUDA: f"GPU-{jetson.uuid}"}):
        assert visible_devices([jetson], "cuda", environ).devices == (jetson,)


def test_on_amd_no_inherited_variable_is_left_to_disagree():
    environ = dict.fromkeys((CUDA, HIP, ORDINAL, ROCR), "1,2") | export_variables(AMD[2:], AMD, "hip")
    assert environ == {ROCR: AMD[2].uuid, HIP: "0", CUDA: "0", ORDINAL: "0"}
