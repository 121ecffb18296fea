import pytest
from msgspec.structs import replace

import gpuprobe
from gpuprobe.admit.decide import Policy, decide
from gpuprobe.admit.placement import with_all_gpus
from gpuprobe.admit.sizing import footprint_of, resolved
from gpuprobe.cli.render import verdict_text
from gpuprobe.footprint import Footprint, Growth, Pool
from gpuprobe.job.load import job_from_mapping
from gpuprobe.snapshot import Backend, HostMemory, Limits, Process
from gpuprobe.units import GIB, MIB
from tests.admit.hosts import card, codes, host, judge

JOB = {"memory": "30GiB"}


def test_the_last_byte_decides():
    assert judge(JOB, card(0, 30)).margin_bytes == 0
    assert judge(JOB, card(0, 30))
    rejected = judge(JOB, card(0, 30, free_bytes=30 * GIB - 1))
    assert not rejected
    assert (rejected.verdict, codes(rejected), rejected.margin_bytes) == ("rejected", ["memory"], -1)


@pytest.mark.parametrize(("headroom", "fits"), [("2GiB", True), ("3GiB", False), ("2%", True), ("3%", False)])
def test_headroom(headroom, fits):
    assert judge(JOB | {"headroom": headroom}, card(0, 32)).fits == fits


def test_unclaimed_leases_count_as_taken():
    assert codes(judge(JOB, card(0, 50, leased_bytes=30 * GIB, unclaimed_bytes=30 * GIB))) == ["memory"]


@pytest.mark.parametrize(
    ("state", "outcome", "code"),
    [
        ({"free_bytes": None}, "unknown", "free_unknown"),
        ({"up": False, "healthy": None}, "unknown", "free_unknown"),
        ({"lease_problem": "unreadable"}, "unknown", "free_unknown"),
        ({"free_bytes": None, "total_bytes": 16 * GIB}, "rejected", "memory"),
        ({"healthy": False}, "rejected", "unhealthy"),
        ({"compute_mode": "prohibited"}, "rejected", "compute_mode"),
        ({"compute_mode": "exclusive_process", "processes": (Process(pid=7),)}, "rejected", "compute_mode"),
        ({"compute_mode": "exclusive_process", "processes": None}, "unknown", "limit_unknown"),
    ],
)
def test_a_device_in_doubt_never_fits(state, outcome, code):
    verdict = judge(JOB, card(0, 70, **state))
    assert verdict.verdict == outcome
    assert code in codes(verdict)


def test_an_idle_exclusive_card_fits():
    assert judge(JOB, card(0, 79.14, compute_mode="exclusive_process"))


def test_a_failed_probe_is_unknown_and_says_why():
    down = host(backends=(Backend(name="nvml", state="down", detail="version mismatch"),))
    verdict = gpuprobe.preflight(JOB, snapshot=down)
    assert (verdict.verdict, verdict.margin_bytes) == ("unknown", None)
    assert "version mismatch" in verdict.reasons[0].message
    assert verdict.estimate.required_bytes == 30 * GIB


def test_a_free_card_does_not_pass_a_job_that_starts_on_a_full_one(monkeypatch):
    cards = (card(0, 5), card(1, 70))
    verdict = judge(JOB, *cards)
    assert (verdict.verdict, verdict.devices[0].index) == ("rejected", 0)
    assert verdict.export["CUDA_VISIBLE_DEVICES"] == "1"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", verdict.export["CUDA_VISIBLE_DEVICES"])
    assert judge(JOB, *cards)


def test_any_chooses_among_the_visible_cards_only(monkeypatch):
    cards = (card(0, 5), card(1, 40), card(2, 70))
    assert judge(JOB, *cards, choose_any=True).devices[0].index == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert judge(JOB, *cards, choose_any=True).export["CUDA_VISIBLE_DEVICES"] == "1"


def test_no_visible_card_is_unknown(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert codes(judge(JOB, card(0, 70))) == ["no_device"]
    assert gpuprobe.preflight(JOB, gpu="H100")


def test_unlike_cards_in_an_unknown_order_are_not_trusted():
    assert judge(JOB, card(0, 70), card(1, 14, name="T4")).verdict == "unknown"


def test_every_rank_needs_a_card_with_room():
    job = JOB | {"gpus": 2}
    assert codes(judge(job, card(0, 70))) == ["gpu_count"]
    assert codes(judge(job, card(0, 70), card(1, 20))) == ["memory"]
    assert judge(job, card(0, 70), card(1, 31)).margin_bytes == GIB


def test_limits_belong_to_the_runtime():
    limits = card(0, 70).limits | {"opencl": Limits(max_allocation_bytes=4 * GIB, source="test")}
    job, device = JOB | {"largest_allocation": "5GiB"}, card(0, 70, limits=limits)
    assert judge(job, device)
    assert codes(judge(job | {"runtime": "opencl"}, device)) == ["max_allocation"]


def estimated(gib, **more):
    return Footprint(method="graph", breakdown={"weights": round(gib * GIB)}, likely_error=0.05, **more)


def test_a_fit_within_the_likely_error_is_tight_and_strict_rejects_it():
    job, hosts = job_from_mapping({"model": "m"}), [host(card(0, 21))]
    verdict = decide(job, estimated(20), hosts, Policy())
    assert (verdict.fits, verdict.tight) == (True, True)
    assert "tight" in verdict.warnings[0]
    assert decide(job, estimated(20), hosts, Policy(strict=True)).verdict == "rejected"
    assert not decide(job, estimated(10), hosts, Policy(strict=True)).tight


@pytest.mark.parametrize("gib", [1, 500])
def test_an_unmodelled_setting_rules_out_either_answer(gib):
    footprint = estimated(gib, unmodelled=("a reference model",))
    assert decide(job_from_mapping({"model": "m"}), footprint, [host(card(0, 70))], Policy()).verdict == "unknown"


@pytest.mark.parametrize(("fraction", "expected"), [(0.2, ["preallocation"]), (0.5, []), (0.999, ["preallocation"])])
def test_the_model_fits_inside_the_pool_and_the_libraries_outside(fraction, expected):
    footprint = estimated(20, pool=Pool(fraction=fraction, of="total"), outside_pool={"libraries": 500 * MIB})
    verdict = decide(job_from_mapping({"model": "m"}), footprint, [host(card(0, 79))], Policy())
    assert codes(verdict) == expected
    assert sum(verdict.estimate.breakdown.values()) == verdict.estimate.required_bytes


def test_a_fleet_needs_as_many_able_hosts_as_the_job_has_nodes():
    fleet = [host(card(0, free), name=name, origin="prometheus") for name, free in zip("abc", (5, 40, 70), strict=True)]

    def ask(nodes):
        job = job_from_mapping(JOB | {"nodes": nodes})
        return decide(job, footprint_of(job), fleet, Policy(choose_any=True))

    assert [device.host for device in ask(2).devices] == ["c", "b"]
    assert ask(2).fits
    assert codes(ask(3))[0] == "gpu_count"


@pytest.mark.parametrize(("name", "fits"), [("P100", True), ("T4", False), ("MI100", False)])
def test_a_pool_of_all_free_memory_leaves_its_reserve_alone(name, fits):
    footprint = estimated(8, pool=Pool(fraction=1.0, of="free", reserve={0: GIB // 2, 70: 3 * GIB}))
    assert decide(job_from_mapping({"model": "m"}), footprint, [host(card(0, 10, name))], Policy()).fits == fits


def test_the_hosts_of_one_job_share_a_runtime():
    cards = {"a": card(0, 79), "b": card(0, 60, "MI250"), "c": card(0, 40, "MI250")}
    fleet = [host(device, name=name, origin="prometheus") for name, device in cards.items()]
    job = job_from_mapping(JOB | {"nodes": 2})
    assert [each.host for each in decide(job, footprint_of(job), fleet, Policy(choose_any=True)).devices] == ["b", "c"]
    assert codes(decide(job, footprint_of(job), fleet[:2], Policy(choose_any=True))) == ["gpu_count"]


def test_an_opencl_job_is_not_passed_on_the_cpu_while_its_gpu_is_out_of_sight():
    cpu = card(0, 70, type="cpu", vendor="intel", backends=("opencl",), limits={"opencl": Limits(source="test")})
    job, opencl = JOB | {"runtime": "opencl"}, Backend(name="opencl", state="up", last_success=2)
    assert gpuprobe.preflight(job, snapshot=host(cpu, backends=(opencl,)))
    lost = Backend(name="nvml", state="down", last_success=1)
    assert gpuprobe.preflight(job, snapshot=host(cpu, backends=(opencl, lost))).verdict == "unknown"


def verdict_of(footprint, *devices, **changes):
    return decide(job_from_mapping({"model": "m"}), footprint, [replace(host(*devices), **changes)], Policy())


def test_what_can_only_add_leaves_a_rejection_standing():
    adds = {"unmodelled": ("a reference model",), "only_adds": frozenset({"a reference model"})}
    rejected = verdict_of(estimated(500, **adds), card(0, 70))
    assert (rejected.verdict, rejected.margin_bytes < 0) == ("rejected", True)
    assert "needs at least 500" in verdict_text(rejected, job_from_mapping({"model": "m"}))
    doubtful = verdict_of(estimated(5, **adds), card(0, 70))
    assert (doubtful.verdict, doubtful.margin_bytes) == ("unknown", None)


def test_what_could_lower_the_need_leaves_no_headline_figure():
    footprint = estimated(
        500, unmodelled=("a reference model", "streaming"), only_adds=frozenset({"a reference model"})
    )
    verdict = verdict_of(footprint, card(0, 70))
    assert (verdict.verdict, set(codes(verdict)), verdict.margin_bytes) == ("unknown", {"unmodelled"}, None)
    assert "GiB" not in verdict_text(verdict, job_from_mapping({"model": "m"}))


def test_a_pools_share_is_of_the_total_less_the_drivers_reserve():
    job = {"memory": "35GiB", "framework": "tensorflow", "memory_fraction": 0.5}
    sizes = {"total_bytes": 70 * GIB + 2 * MIB}
    assert judge(job, card(0, 60, **sizes))
    assert codes(judge(job, card(0, 60, reserved_bytes=GIB, **sizes))) == ["preallocation"]


def test_host_memory_is_judged_and_its_limit_named():
    footprint, ram = estimated(10, host_bytes=300 * GIB), HostMemory(available_bytes=64 * GIB, limited_by="its cgroup")
    verdict = verdict_of(footprint, card(0, 70), host_memory=ram)
    assert (verdict.verdict, codes(verdict), verdict.placements) == ("rejected", ["host_memory"], ())
    assert "300.00 GiB of host RAM, but its cgroup has 64.00 GiB" in verdict.reasons[0].message
    assert verdict_of(footprint, card(0, 70), host_memory=HostMemory(available_bytes=300 * GIB))
    assert "300.00 GiB of host RAM" in verdict_of(footprint, card(0, 70)).warnings[0]


def test_a_card_that_shares_the_hosts_memory_counts_both_needs():
    footprint, ram = estimated(40, host_bytes=40 * GIB), HostMemory(available_bytes=70 * GIB)
    assert verdict_of(footprint, card(0, 70), host_memory=ram)
    assert codes(verdict_of(footprint, card(0, 70, unified_memory=True), host_memory=ram)) == ["host_memory"]


@pytest.mark.parametrize(("steps", "outcome"), [(50, "fits"), (1000, "rejected"), (None, "unknown")])
def test_growth_is_projected_over_the_loop(steps, outcome):
    growth = Growth(bytes_per_step=GIB, steps_seen=3, steps=steps, file="train.py", line=12)
    verdict = verdict_of(estimated(10, growth=growth), card(0, 70))
    assert (verdict.verdict, verdict.estimate.growth_bytes_per_step) == (outcome, GIB)
    assert sum(verdict.estimate.breakdown.values()) == verdict.estimate.required_bytes
    if outcome != "fits":
        assert "at train.py:12, which fills GPU 0 (A100-80GB) at about step 63" in verdict.reasons[0].message
        assert (codes(verdict) == ["growth"]) == (outcome == "rejected")


def test_a_cards_warning_reaches_the_verdict():
    verdict = judge(JOB, card(0, 70, warnings=("a row remap is pending",)))
    assert (verdict.fits, verdict.warnings) == (True, ("GPU 0 (A100-80GB): a row remap is pending",))


def test_an_arc_card_refuses_one_large_buffer():
    assert codes(gpuprobe.preflight({"memory": "8GiB", "largest_allocation": "5GiB"}, gpu="Arc A770")) == [
        "max_allocation"
    ]


def test_a_rejection_within_the_likely_error_says_so():
    assert "might run all the same" in verdict_of(estimated(20), card(0, 20)).warnings[0]
    assert verdict_of(estimated(40), card(0, 20)).warnings == ()


@pytest.mark.parametrize(
    ("words", "visible", "count"),
    [
        ("torchrun --nproc-per-node=gpu", {}, 4),
        ("deepspeed", {"CUDA_VISIBLE_DEVICES": "1,3"}, 2),
        ("torchrun --nproc-per-node=3", {}, 3),
        ("python", {}, None),
    ],
)
def test_a_launcher_that_takes_every_gpu_is_shown_the_hosts(tmp_path, words, visible, count):
    (tmp_path / "train.py").write_text("import torch")
    job = resolved(job_from_mapping({"command": [*words.split(), str(tmp_path / "train.py")]}))
    four = host(*(card(index, 70) for index in range(4)))
    assert with_all_gpus(job, lambda: [four], Policy(environ=visible)).gpus == count
