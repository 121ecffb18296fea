"""Long loops are shortened, and still reach what comes late in them."""

import pytest

from gpuprobe.units import MIB

SETUP = """
model = nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(rows=256):
    output = model(torch.randn(rows, 256, device="cuda"))
    output.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return output
@torch.no_grad()
def evaluate(rows=2**18):
    return model.eval()(torch.empty(rows, 256, device="cuda")), model.train()
"""
EVALUATION = 2 * 2**18 * 256 * 4
OUTPUT = 256 * 256 * 4

LATE = {
    "a period": "for step in range(10**7):\n train()\n if step and step % 5000 == 0: evaluate()",
    "a period inside another": (
        "for step in range(1, 10**7):\n train()\n if step % 100 == 0:\n  if step % 5000 == 0: evaluate()"
    ),
    "a skipped iteration": "for step in range(1, 10**7):\n train()\n if step % 5000: continue\n evaluate()",
    "one epoch": "for epoch in range(90):\n for _ in range(10**5): train()\n if epoch == 40: evaluate()",
    "the last step": "for step in range(10**7):\n train()\n last = step == 10**7 - 1\n if last: evaluate()",
    "the way out": "step = 0\nwhile True:\n train()\n step += 1\n if step >= 10**7:\n  evaluate()\n  break",
    "the end": "step = 0\nwhile step < 10**7:\n train()\n step += 1\nevaluate()",
    "a size that follows the counter": (
        "step = 0\nwhile step < 10**7:\n train()\n evaluate(1 + step // 10**6 * 30000)\n step += 1"
    ),
    "a return from an inner loop": (
        "def main(step=0):\n while True:\n  for _ in range(100):\n   train()\n   step += 1\n"
        "   if step >= 10**7: return 2**18\nevaluate(main())"
    ),
    "a schedule": "for epoch in range(90):\n for _ in range(10**5): train()\n if epoch in (30, 60): evaluate()",
    "the end of a warm-up": (
        "step = 0\nfor epoch in range(90):\n for _ in DataLoader(range(10**4)):\n  train()\n"
        "  evaluate(1 if step < 10**5 else 2**18)\n  step += 1"
    ),
    "the clock": (
        "import time\nstart = time.time()\nfor _ in range(10**7):\n train()\n if time.time() - start > 3600: evaluate()"
    ),
    "a short list": "for rows in (1, 2, 3, 4, 2**18, 5):\n for _ in range(10**5): train()\n evaluate(rows)",
    "a long list": "for rows in [[0]] * 700 + [[0] * 2**18] + [[0]] * 9000:\n evaluate(len(rows))",
    "a generator": "for rows in ([0] * (2**18 if at == 700 else 1) for at in range(9000)):\n evaluate(len(rows))",
    "a grid of settings": (
        "import itertools\nfor rows, _ in itertools.product((1, 2, 2**18, 3), 'ab'):\n"
        " for _ in range(10**5): train()\n evaluate(rows)"
    ),
    "an endless loader": (
        "import itertools\nfor step, _ in enumerate(itertools.cycle(DataLoader(range(2)))):\n"
        " train()\n if step == 10**6: break\nevaluate()"
    ),
    "a thread": (
        "import threading\ndef main():\n for _ in range(10**7): train()\n evaluate()\n"
        "threading.Thread(target=main).start()"
    ),
}


@pytest.mark.parametrize("loop", LATE.values(), ids=LATE)
def test_a_late_evaluation_is_reached(dry, loop):
    result = dry(SETUP + loop)
    assert result.footprint.tensor_peak_bytes > EVALUATION
    assert result.footprint.peak_at.phase == "evaluation"
    assert result.code_at(result.footprint.peak_at).startswith("return model.eval()")
    assert not result.footprint.unmodelled


def test_a_branch_that_the_loop_is_too_short_for_is_not_taken(dry):
    loop = "for step in range(1, 4000):\n train()\n if step % 5000 == 0 or step > 9000: evaluate()"
    assert "evaluation" not in dry(SETUP + loop).footprint.phases


def test_an_evaluation_that_was_not_reached_is_named(dry):
    footprint = dry(SETUP + "for _ in range(10**7):\n if train().mean().item() < 0.01: evaluate()").footprint
    assert "train.py:14 was not reached" in footprint.warnings[0]


@pytest.mark.parametrize(
    "statement", ["sum(test(batch) for batch in loader)", "sum(map(test, loader))", "[test(each) for each in loader]"]
)
def test_a_loader_is_shortened_however_it_is_read(dry, statement):
    setup = "loader = DataLoader(range(10**7))\ndef test(batch):\n print(batch)\n return evaluate(1)[0].sum().item()\n"
    assert 2 < len(dry(SETUP + setup + statement).printed) < 40


def test_a_generator_that_feeds_a_loop_does_not_run_dry(dry):
    loop = (
        "rows = (len(each) for each in DataLoader(range(10**7)))\nfor _ in range(10**6): train(next(rows))\nevaluate()"
    )
    assert "evaluation" in dry(SETUP + loop).footprint.phases


def test_a_loop_over_layers_or_time_steps_runs_whole(dry):
    result = dry("""
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(60)).cuda()
        states = [torch.zeros(4, 8, device="cuda")]
        for layer in layers:
            states.append(layer(states[-1]))
        for _ in range(200):
            states.append(layers[0](states[-1]))
        print(len(states))
    """)
    assert result.printed == ["261"]


@pytest.mark.parametrize(
    ("loop", "steps"),
    [
        ("for _ in range(5000):\n kept.append(train().detach())", 5000),
        ("for epoch in range(10):\n for _ in range(500):\n  kept.append(train().detach())", 5000),
        ("for epoch in range(10):\n kept = []\n for _ in range(500):\n  kept.append(train().detach())", 500),
        ("step = 0\nwhile True:\n kept.append(train().detach())\n step += 1\n if step == 5000: break", 5000),
        ("while True:\n kept.append(train().detach())", None),
    ],
)
def test_growth_has_its_line_and_the_length_of_its_loop(dry, loop, steps):
    result = dry(f"{SETUP}kept = []\n{loop}")
    growth = result.footprint.growth
    assert (growth.bytes_per_step, growth.steps) == (OUTPUT, steps)
    assert result.code_at(growth) == "kept.append(train().detach())"


def test_what_a_rare_branch_keeps_is_spread_over_its_period(dry):
    result = dry(
        SETUP + "kept = []\nfor step in range(10**6):\n output = train()\n if step % 64 == 0: kept.append(output)"
    )
    growth = result.footprint.growth
    assert (growth.bytes_per_step, growth.steps) == (OUTPUT // 64, 10**6)
    assert result.code_at(growth).endswith("kept.append(output)")


@pytest.mark.parametrize(
    ("container", "trim"),
    [("__import__('collections').deque(maxlen=300)", ""), ("[]", "if len(kept) > 300: kept.pop(0)")],
)
def test_a_bounded_container_is_sized_full_and_is_no_growth(dry, container, trim):
    footprint = dry(
        f"{SETUP}kept = {container}\nfor _ in range(10**6):\n kept.append(train().detach())\n {trim}"
    ).footprint
    assert footprint.growth is None
    assert footprint.tensor_peak_bytes - footprint.breakdown["workspaces"] == pytest.approx(305 * OUTPUT, rel=0.02)


def test_garbage_in_cycles_is_no_growth(dry):
    assert dry(SETUP + "for _ in range(10**6):\n cycle = [train()]\n cycle.append(cycle)").footprint.growth is None


def test_a_total_that_keeps_graphs_is_sized_over_the_whole_evaluation(dry):
    footprint = dry("""
        model = nn.Sequential(nn.Linear(4, 2**14), nn.Tanh()).cuda().eval()
        total = 0
        for batch in DataLoader(torch.zeros(16000, 4), batch_size=16):
            total += model(batch.cuda()).sum()
    """).footprint
    assert footprint.tensor_peak_bytes == pytest.approx(1000 * MIB, rel=0.03)


def test_generation_by_hand_reaches_its_last_token_in_a_few_passes(dry):
    result = dry("""
        model = nn.Embedding(64, 2**14).cuda()
        model.register_forward_hook(lambda module, args, output: print(args[0].shape[1]))
        tokens = torch.zeros(1, 1, dtype=torch.long, device="cuda")
        with torch.no_grad():
            while tokens.size(1) <= 500:
                token = model(tokens)[:, -1, :64].argmax(-1, keepdim=True)
                if token.item() == 31:
                    break
                tokens = torch.cat([tokens, token], dim=1)
    """)
    assert len(result.printed) < 12
    assert result.printed[-1] == "500"


def test_a_cache_that_is_grown_by_hand_is_sized_at_its_full_length(dry):
    footprint = dry("""
        model = nn.Embedding(4, 2**12).cuda()
        caches = [torch.zeros(0, 2**12, device="cuda") for _ in range(8)]
        with torch.no_grad():
            for _ in range(4096):
                state = model(torch.zeros(1, dtype=torch.long, device="cuda"))
                for layer in range(8):
                    caches[layer] = torch.cat([caches[layer], state])
    """).footprint
    assert footprint.tensor_peak_bytes == pytest.approx(9 * 64 * MIB, rel=0.02)


@pytest.mark.parametrize("length", [2, 200])
def test_a_generated_sequence_ends_by_itself(dry, length):
    """A trainer may drop one that was cut short, and then take less memory than a real run."""
    printed = dry(f"""
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24, vocab_size=99, eos_token_id=7)).cuda()
        output = model.generate(torch.ones(2, 4, dtype=torch.long).cuda(), max_new_tokens={length}, pad_token_id=0)
        print(output.shape[1], (output == 7).nonzero()[:, 1].tolist())
    """).printed
    assert printed == [f"{length + 4} {[length + 3] * 2}"]
