import pytest

import gpuprobe
from gpuprobe.admit.cards import CARDS
from gpuprobe.admit.catalogue import what_if
from gpuprobe.units import GIB
from tests.support import ROOT


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_every_name_finds_its_own_card(card):
    for name in (card.name, *card.aliases):
        assert what_if(name.swapcase().replace(" ", "-")).devices[0].name == card.name


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rtx4090", "RTX 4090"),
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla V100-PCIE-32GB", "V100-32GB"),
        ("AMD Instinct MI300X", "MI300X"),
        ("AMD Instinct MI300X VF", "MI300X"),
        ("AMD Instinct MI250X/MI250", "MI250X"),
        ("AMD Instinct MI50 32GB", "MI50-32GB"),
        ("AMD Instinct MI300A Accelerator", "MI300A"),
        ("AMD Radeon AI PRO R9700", "R9700"),
        ("AMD Radeon Pro W7900", "W7900"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA RTX 5000 Ada Generation", "RTX 5000 Ada"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GH200 144G HBM3e", "GH200-144GB"),
        ("Intel(R) Arc(TM) A770 Graphics", "Arc A770"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA_A100_80GB_PCIe", "A100-80GB"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090 Laptop"),
    ],
)
def test_names_as_drivers_and_people_write_them(typed, name):
    assert what_if(typed).devices[0].name == name


def test_a_size_is_a_generic_card_and_there_are_as_many_as_the_job_asks():
    verdict = gpuprobe.preflight({"memory": "1GiB", "gpus": 3}, gpu="24GiB", free="10GiB")
    assert verdict.origin == "what-if"
    assert [(device.total_bytes, device.free_bytes) for device in verdict.devices] == [(24 * GIB, 10 * GIB)] * 3


def test_the_nominal_size_does_not_fit():
    assert not gpuprobe.preflight({"memory": "24GiB"}, gpu="RTX 4090")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"gpu": "RTX 4091"}, "did you mean"),
        ({"gpu": "24"}, "no unit"),
        ({"gpu": "T4 80GB"}, "not in the catalogue"),
        ({"gpu": "T4", "free": "20GiB"}, "more than"),
        ({"free": "20GiB"}, "needs --gpu"),
        ({"gpu": "T4", "snapshot": "host.json"}, "give one"),
    ],
)
def test_mistakes(options, says):
    with pytest.raises(gpuprobe.InputError, match=says):
        gpuprobe.preflight({"memory": "1GiB"}, **options)


def test_estimate_lists_exactly_the_cards_that_preflight_accepts():
    job = {"memory": "30GiB"}
    listed = gpuprobe.estimate(job).cards
    assert listed[0] in ("RTX 5090", "RTX PRO 4500")
    assert set(listed) == {card.name for card in CARDS if gpuprobe.preflight(job, gpu=card.name)}


def test_a_pool_that_would_fill_any_card_is_no_larger_than_the_largest():
    job = {"model": str(ROOT / "examples/llama-8b.json"), "task": "infer", "batch_size": 64, "seq_len": 128}
    estimate = gpuprobe.estimate(job | {"new_tokens": 4000})
    assert estimate.required_bytes < estimate.expected_bytes <= round(max(card.usable_gib for card in CARDS) * GIB)
