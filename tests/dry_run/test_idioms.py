"""What public training scripts do beside their loops, none of which may stop a dry run."""


def test_a_checkpoint_that_holds_the_loss_loads_again(dry):
    result = dry("""
        import yaml
        loss = nn.Linear(8, 8).cuda()(torch.randn(100, 8, device="cuda")).mean().item()
        torch.save({"loss": loss}, "best.pt")
        print(torch.load("best.pt", weights_only=True), yaml.safe_dump({"loss": loss}).strip())
    """)
    assert result.printed == ["{'loss': 0.5} loss: 0.5"]


def test_packed_sequences_keep_their_lengths_on_the_host(dry):
    result = dry("""
        rnn = nn.LSTM(8, 16, batch_first=True).cuda()
        words = torch.randn(3, 9, 8, device="cuda", requires_grad=True)
        packed = nn.utils.rnn.pack_padded_sequence(words, torch.tensor([2, 7, 4]), True, enforce_sorted=False)
        output, lengths = nn.utils.rnn.pad_packed_sequence(rnn(packed)[0], True)
        output[:, : lengths.max()].sum().backward()
        print(len(packed.data), list(output.shape), lengths.tolist(), lengths.device, words.grad.device)
    """)
    assert result.printed == ["13 [3, 7, 16] [2, 7, 4] cpu cuda:0"]


def test_a_lazy_layer_gets_its_weights_on_the_gpu(dry):
    result = dry("""
        layer = nn.LazyLinear(512).cuda()
        layer(torch.randn(4, 256, device="cuda")).sum().backward()
        print(layer.weight.device, list(layer.weight.grad.shape))
    """)
    assert result.printed == ["cuda:0 [512, 256]"]


def test_probabilities_add_up_on_the_host(dry):
    result = dry("""
        scores = nn.Linear(8, 100).cuda()(torch.randn(2, 8, device="cuda"))
        print(torch.cat([scores.softmax(1)] * 2).detach().cpu().numpy().sum(1).round(3).tolist())
    """)
    assert result.printed == ["[1.0, 1.0, 1.0, 1.0]"]


def test_a_model_can_be_exported(dry):
    result = dry("""
        import os
        model, example = nn.Linear(8, 8).cuda(), torch.randn(2, 8, device="cuda")
        torch.jit.script(model).save("scripted.pt")
        torch.jit.save(torch.jit.trace(model, example), "traced.pt")
        torch.onnx.export(model, (example,), "model.onnx", opset_version=17)
        print(all(map(os.path.exists, ["scripted.pt", "traced.pt", "model.onnx"])))
    """)
    assert result.printed == ["True"]


def test_a_pool_that_fills_up_is_counted_full_and_is_no_growth(dry):
    result = dry("""
        model, pool = nn.Linear(8, 2**18, bias=False).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(100_000):
            images = model(torch.randn(2, 8, device="cuda"))
            for image in images.detach():
                if len(pool) < 500:
                    pool.append(image)
            images.sum().backward()
            optimizer.step()
    """)
    assert result.footprint.growth is None
    assert 500 <= result.footprint.tensor_peak_bytes / 2**20 < 580


def test_an_error_that_is_printed_before_an_exit_is_the_one_shown(dry):
    result = dry(
        """
        try:
            torch.ones(2, device="cuda").view(3)
        except Exception:
            raise SystemExit(1)
        """,
        fails=True,
    )
    assert "invalid for input of size 2" in result.failure.problem


def test_an_installed_sampler_is_shortened(dry, tmp_path):
    (library := tmp_path / "site-packages/diffusers/pipelines").mkdir(parents=True)
    (library / "sampler.py").write_text(
        "def sample(model, image, timesteps, seen, latest=()):\n"
        "    for time in timesteps:\n"
        "        image = model(image)\n"
        "        seen.append(time)\n"
        "        latest = [*latest[-3:], image]\n"
    )
    result = dry(f"""
        import sys
        sys.path.append({str(library)!r})
        from sampler import sample
        with torch.no_grad():
            sample(nn.Linear(8, 8).cuda(), torch.randn(2, 8, device="cuda"), range(1000), seen := [])
        print(len(seen) < 100)
    """)
    assert result.printed == ["True"]
    assert "generation" in result.footprint.phases


def test_milestones_are_visited_and_an_index_stays_in_its_loop(dry):
    result = dry("""
        model, sizes, seen = nn.Linear(8, 8).cuda(), {400: "large", 700: "small"}, set()
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(1000):
            if epoch in sizes:
                seen.add(sizes[epoch])
            seen.add("middle" if 500 < epoch < 600 else "edge")
            for index, batch in enumerate(DataLoader(torch.randn(80, 8), 4)):
                if index >= 20:
                    seen.add("impossible")
                model(batch.cuda()).sum().backward()
                optimizer.step()
        print(*sorted(seen))
    """)
    assert result.printed == ["edge large middle small"]


def test_what_is_taken_once_in_a_short_loop_is_no_growth(dry):
    result = dry("""
        model, kept = nn.Linear(8, 8).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for is_second in iter([False, True, False]):
            model(torch.randn(4, 8, device="cuda")).sum().backward()
            optimizer.step()
            if is_second:
                kept.append(torch.empty(2**20, device="cuda"))
    """)
    assert result.footprint.growth is None
