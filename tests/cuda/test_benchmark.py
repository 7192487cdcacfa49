from benchmarks import gpu


def test_the_benchmark_gives_every_line(device, monkeypatch):
    monkeypatch.setattr(gpu, "ROUND", {"speculative_num_steps": 2, "speculative_num_draft_tokens": 2})
    sizes = gpu.Sizes(1, 32, 32, 2, 1, 32, 16, prompt=2, steps=1, attending=2, context=20)
    lines = list(gpu.measure(device, sizes))
    assert len({work for work, _, _ in lines}) == 12
    assert not any("nan" in result for _, result, _ in lines)
