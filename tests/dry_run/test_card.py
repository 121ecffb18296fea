"""A script sees the judged card, and only what it puts there is charged."""

import pytest

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.trace.command.report import footprint_of
from gpuprobe.job.spec import Job
from gpuprobe.units import GIB, MIB

QUERIES = """
    card = torch.cuda.get_device_properties(0)
    print(torch.cuda.is_available(), torch.accelerator.current_accelerator(), torch.cuda.device_count())
    print(card.name, torch.cuda.get_device_capability(), bool(torch.version.cuda), bool(torch.version.hip))
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    free, total = torch.cuda.mem_get_info()
    print(torch.cuda.memory_allocated(), total - free, round(card.total_memory / 2**30, -1))
    print(torch.cuda.is_bf16_supported(including_emulation=False))
"""


@pytest.mark.parametrize(
    ("card", "identity", "gibibytes", "bf16"),
    [("T4", "T4 (7, 5) True False", 10.0, False), ("MI300X", "MI300X (9, 4) False True", 190.0, True)],
)
def test_queries_answer_as_the_card_would(dry, card, identity, gibibytes, bf16):
    printed = dry(QUERIES, card=card).printed
    assert printed[1].endswith(identity)
    assert [printed[0], *printed[2:]] == ["True cuda 1", f"{GIB} {GIB} {gibibytes}", str(bf16)]


ON_THE_GPU = [
    "torch.tensor([], device=0)",
    "torch.as_tensor(torch.ones(3), device='cuda:0')",
    "torch.ones(3).pin_memory().to(gpu, non_blocking=True)",
    "torch.ones(3).type_as(gpu)",
    "torch.ones(3).type(torch.cuda.HalfTensor)",
    "torch.cuda.FloatTensor(3, 4)",
    "gpu.new_tensor([1, 2])",
    "gpu[[0, 1]] * torch.tensor(2.0)",
    "copy.deepcopy(gpu)",
    "torch.randn(3, device='cuda', generator=torch.Generator('cuda'))",
    "nn.LSTM(3, 3).to(0)(gpu[None])[0]",
    "torch.compile(nn.Linear(3, 3)).cuda()._orig_mod.weight",
    "default_device(lambda: nn.Linear(3, 3).weight)",
    "ThreadPoolExecutor().submit(torch.ones(3).cuda).result()",
    "torch.sparse.mm(torch.eye(3).to_sparse().cuda(), gpu[:, None])",
    "gradient(nn.Embedding(9, 4, sparse=True).cuda())",
]
ON_THE_HOST = [
    "gpu.cpu()",
    "torch.zeros_like(gpu, device='cpu')",
    "torch.tensor([gpu.sum()])",
    "nn.Linear(3, 3).weight",
]


def test_a_tensor_says_where_the_script_has_put_it(dry):
    setup = """
import copy
from concurrent.futures import ThreadPoolExecutor
gpu = torch.randn(3).cuda()
def default_device(make):
    with torch.device("cuda"):
        return make()
def gradient(table):
    table(torch.arange(3).cuda()).sum().backward()
    torch.optim.SGD(table.parameters(), lr=0.1).step()
    return table.weight.grad
"""
    expressions = ON_THE_GPU + ON_THE_HOST
    printed = dry(setup + "\n".join(f"print(({each}).device)" for each in expressions)).printed
    expected = dict.fromkeys(ON_THE_GPU, "cuda:0") | dict.fromkeys(ON_THE_HOST, "cpu")
    assert dict(zip(expressions, printed, strict=True)) == expected


def test_host_weights_cost_no_ram_and_are_not_charged(dry):
    result = dry("""
        import resource
        layers = [nn.Linear(2**15, 2**15) for _ in range(8)]
        data = torch.arange(10.0).cumsum(0)
        layers[0].half().cuda()
        print(data[-1].item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20)
    """)
    assert result.printed == ["45.0 True"]
    assert result.footprint.tensor_peak_bytes == pytest.approx(2 * GIB, rel=0.001)
    assert result.footprint.peak_at.phase == "load"
    assert result.footprint.host_bytes == pytest.approx(34 * GIB, abs=GIB)


def test_a_script_that_stays_on_the_host_has_no_footprint(dry):
    run = dry("nn.Linear(8, 8)(torch.ones(8)).sum().backward()").run
    with pytest.raises(CannotTellError, match="without putting a PyTorch tensor on the GPU"):
        footprint_of(Job(), run, None)


def test_mixed_precision_steps_as_on_a_gpu(dry):
    result = dry("""
        from torch.utils.checkpoint import checkpoint
        model = nn.Linear(2**12, 2**12, bias=False).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        def block(inputs):
            print(inputs.device, model(inputs).dtype)
            return model(inputs).tanh()
        for reentrant in (True, False):
            with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream() if reentrant else None):
                inputs = torch.ones(2**12, device="cuda", requires_grad=True)
                loss = checkpoint(block, inputs, use_reentrant=reentrant).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert result.printed == ["cuda:0 torch.float16"] * 4
    assert result.footprint.breakdown["optimizer state"] == 128 * MIB
    assert result.run.streams


@pytest.mark.parametrize(("options", "copies"), [("", 5), ("fused=True", 4)])
def test_an_optimizer_takes_the_path_of_a_gpu(dry, options, copies):
    footprint = dry(f"""
        weights = [nn.Parameter(torch.empty(2**24, device="cuda")) for _ in range(16)]
        optimizer = torch.optim.Adam(weights, {options})
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer.step()
    """).footprint
    assert footprint.tensor_peak_bytes == pytest.approx(copies * GIB, rel=0.001)


def test_data_parallel_splits_the_batch_and_gathers_on_the_first_gpu(dry):
    script = """
        model = nn.DataParallel(nn.Sequential(nn.Linear(8, 2**14), nn.Tanh(), nn.Linear(2**14, 1))).cuda()
        model(torch.randn(2**14, 8).cuda()).sum().backward()
    """
    one, four = (dry(script, gpus=gpus).footprint.tensor_peak_bytes for gpus in (1, 4))
    assert four == pytest.approx(one / 4, rel=0.03)


def test_a_script_that_names_two_gpus_is_sized_by_the_fuller(dry):
    footprint = dry("held = [torch.empty(2**28 * (1 + gpu), device=gpu) for gpu in (0, 1)]").footprint
    assert (footprint.tensor_peak_bytes, footprint.gpus) == (2 * GIB, 2)


def test_compiling_is_stated_and_widens_the_error(dry):
    script = "{}(nn.Linear(8, 8).cuda())(torch.ones(8, device='cuda'))"
    eager, compiled = (dry(script.format(call)).footprint for call in ("", "torch.compile"))
    assert any("torch.compile was run eagerly" in each for each in compiled.assumptions)
    assert compiled.likely_error > 2 * eager.likely_error


def test_a_search_for_convolution_kernels_is_on_record(dry):
    script = "torch.backends.cudnn.benchmark = True\nnn.Conv2d(3, 3, 3).cuda()(torch.ones(1, 3, 8, 8).cuda())"
    assert [each.searched for _, each in dry(script).run.convolutions] == [True]


def test_a_share_that_the_script_sets_itself_is_a_limit(dry):
    script = "torch.cuda.set_per_process_memory_fraction(0.1)\ntorch.empty(2**30, device='cuda')"
    assert "limits itself to 2.35 GiB" in dry(script).footprint.refusals[0].message
