"""One rank on a fake process group."""

import json
import subprocess
import sys

import pytest

from gpuprobe.units import MIB

MODEL = """
import gc, json, os, torch, torch.distributed as dist
from torch import nn

def model():
    return nn.Sequential(*[nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)) for _ in range(2)])

def train(net, device):
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    for _ in (1, 2, 3):
        net(torch.randn(16, 1024, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer
"""
WEIGHTS = 4 * (1024 * 1024 + 1024) * 4
DDP = """
def rank_main(rank, ranks):
    gpu = torch.cuda.is_available()
    dist.init_process_group("nccl" if gpu else "gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=ranks)
    device = f"cuda:{rank}" if gpu else "cpu"
    run = lambda: train(nn.parallel.DistributedDataParallel(model().to(device)), device)
    if gpu:
        return run()
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    profile.export_chrome_trace(f"rank{rank}.json")

if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank_main, args=(2,), nprocs=2, start_method="fork")
"""
SHARDED = """
from torch.distributed import checkpoint, device_mesh, fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.tensor import parallel

dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
count, gathered = torch.ones(1, device="cuda"), [None] * 4
dist.all_reduce(count)
dist.all_gather_object(gathered, "rank")
assert (dist.get_backend(), count.item(), gathered) == ("nccl", 4, ["rank"] * 4)

def ddp(**options):
    net = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(model(), nn.BatchNorm1d(1024)))
    return nn.parallel.DistributedDataParallel(net.cuda(), device_ids=[0], **options)

def compressed():
    net = ddp(find_unused_parameters=True)
    net.register_comm_hook(None, fp16_compress_hook)
    return net

def fsdp1():
    policy = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    net = fsdp.FullyShardedDataParallel(model(), auto_wrap_policy=policy, device_id=0, use_orig_params=True)
    assert len(fsdp.FullyShardedDataParallel.optim_state_dict(net, train(net, "cuda"))["state"]) == 8
    return net

def fsdp2():
    net = model()
    for block in net:
        fsdp.fully_shard(block)
    checkpoint.save(net.state_dict(), checkpoint_id="saved")
    return fsdp.fully_shard(net)

def tensor_parallel():
    mesh, net = device_mesh.init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor")), model().cuda()
    for block in net:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["tensor"], plan)
    return net

train(model().cuda(), "cuda")  # cuBLAS takes its workspaces.
held, kept = {}, []
for make in (ddp, compressed, fsdp1, fsdp2, tensor_parallel):
    gc.collect()
    before = torch.cuda.memory_allocated()
    kept += [net := make(), train(net, "cuda")]
    gc.collect()
    held[make.__name__] = torch.cuda.memory_allocated() - before
print("held", json.dumps(held))
dist.send(count, 1)
"""


def test_ddp_under_spawn_matches_a_real_gloo_run(dry_run, folder, monkeypatch):
    estimate, _ = dry_run(MODEL + DDP)
    assert "rank 0 of 2" in " ".join(estimate.assumptions)
    assert "NCCL buffers" in estimate.breakdown
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def real_peaks():
        (folder / "store").unlink(missing_ok=True)  # The ranks would try the last run's addresses.
        subprocess.run([sys.executable, "train.py"], check=True)
        for rank in (0, 1):
            events = json.loads((folder / f"rank{rank}.json").read_text())["traceEvents"]
            yield max(event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]")

    # The profiler misses a bucket that gloo's own thread happens to free, which can only raise its figure.
    real = min(*real_peaks(), *real_peaks())
    assert estimate.tensor_peak_bytes - estimate.breakdown.get("workspaces", 0) == pytest.approx(real, rel=0.03)


def test_each_kind_of_parallelism_keeps_its_share(dry_run):
    estimate, output = dry_run(MODEL + SHARDED, "torchrun --nproc-per-node 4 train.py")
    assert estimate.unmodelled == ("the other ranks, which hold other parts of the model than rank 0",)
    held = json.loads(next(line for line in output if line.startswith("held")).removeprefix("held"))
    # Between steps there are the weights and Adam's two moments, DDP's buckets, and FSDP1's flat gradient.
    shares = {"ddp": 4, "compressed": 4, "fsdp1": 4 / 4, "fsdp2": 3 / 4, "tensor_parallel": 3 / 2}
    assert held == {name: pytest.approx(share * WEIGHTS, abs=MIB) for name, share in shares.items()}


def test_ranks_that_the_script_starts_itself(dry_run, folder):
    (folder / "other.py").write_text("import sys; sys.exit('cuda' in sys.argv)")
    script = """
        import multiprocessing, os, subprocess, sys, torch

        def work(rank):
            print("rank", rank)
            torch.empty(2**20, device=rank)

        ranks = [multiprocessing.Process(target=work, args=(rank,)) for rank in (0, 1, 2)]
        [each.start() for each in ranks], [each.join() for each in ranks]
        assert subprocess.call([sys.executable, "-c", "exit(1)"], env=os.environ | {"LOCAL_RANK": "1"}) == 0
        subprocess.run([sys.executable, "other.py"])
    """
    estimate, output = dry_run(script)
    assert [line for line in output if line.startswith("rank")] == ["rank 0"]
    assert estimate.tensor_peak_bytes == 4 * MIB
    assert estimate.unmodelled == ("other.py, which the script runs in another process",)


def test_what_rank_0_receives(dry_run):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")

        def received(collect, sent):
            parts = [torch.zeros_like(sent) for _ in range(2)]
            collect(parts, sent)
            return torch.cat(parts).tolist()

        shape, positions = torch.tensor([3, 4], device="cuda"), torch.arange(1, 33, device="cuda")
        assert received(lambda parts, sent: dist.gather(sent, parts), shape) == [3, 4, 3, 4]
        assert received(lambda parts, sent: dist.all_to_all(parts, [sent, sent]), shape) == [3, 4, 3, 4]
        assert received(dist.all_gather, shape) == [3, 4, 3, 4]
        assert received(dist.all_gather, positions) == list(range(1, 65))
        flat = torch.zeros(8, dtype=torch.long, device="cuda")
        dist.all_gather_into_tensor(flat, positions[:4].view(4, 1))
        assert flat.tolist() == [1, 2, 3, 4] * 2
        both = [torch.zeros(4, dtype=torch.long, device="cuda") for _ in range(2)]
        dist.group.WORLD.allgather_into_tensor_coalesced(both, [shape, shape + 2])
        assert [each.tolist() for each in both] == [[3, 4, 3, 4], [5, 6, 5, 6]]
    """
    assert dry_run(script, "torchrun --nproc-per-node 2 train.py")[0].unmodelled == ()


def test_a_rank_that_uses_the_others_gpus_widens_the_error(dry_run):
    script = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        pieces = [torch.empty(2**30, dtype=torch.uint8, device=f"cuda:{gpu}") for gpu in sys.argv[1]]
    """
    alone, spread = (dry_run(script, f"torchrun --nproc-per-node 4 train.py {gpus}")[0] for gpus in ("0", "0123"))
    assert spread.required_bytes == alone.required_bytes
    # Three more pieces, and three more contexts.
    assert spread.likely_error_bytes - alone.likely_error_bytes > 4.5 * 1024 * MIB
    assert "up to 4.5 GiB more" in " ".join(spread.assumptions)
