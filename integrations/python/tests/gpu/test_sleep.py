"""Giving the device's memory back for a while."""

from pathlib import Path

import pytest
from programs import run

LAUNCH = ("-m", "restow")
MODEL_WITH_A_GRAPH = """
    import pytest, restow, torch
    with restow.tag("model"):
        layers = [torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8)]
        model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.ones(64, 2048).cuda()
        right, graph = model(x).cpu(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = model(x)
"""


@pytest.mark.parametrize("options", [(), ("--overflow",)])
def test_all_goes_back_and_a_graph_is_good_after_waking(
    tmp_path: Path, options: tuple[str]
) -> None:
    source = """
    for _ in range(2):
        restow.sleep()
        assert torch.cuda.memory_reserved() == 0 and restow.statistics().overflow_bytes > 128 << 20
        restow.wake(), y.zero_(), graph.replay()
        assert torch.equal(y.cpu(), right)
    figures = restow.statistics()
    assert figures.crossed_bytes < figures.spilled_bytes + figures.fetched_bytes
    assert figures.spilled_bytes < figures.fetched_bytes * 0.8
    restow.release_host_copies()
    assert restow.statistics().pinned_bytes == 0
    """
    assert "now pages" not in run(tmp_path, MODEL_WITH_A_GRAPH + source, *LAUNCH, *options).stderr


def test_with_overflow_a_graph_wakes_what_it_names(tmp_path: Path) -> None:
    source = """
    restow.sleep("model"), graph.replay()
    assert torch.equal(y.cpu(), right)
    """
    run(tmp_path, MODEL_WITH_A_GRAPH + source, *LAUNCH, "--overflow")


def test_other_models_run_while_the_first_to_multiply_is_asleep(tmp_path: Path) -> None:
    source = """
    restow.sleep("model")
    other, ones = torch.nn.Linear(2048, 2048, device="cuda"), torch.ones(8, 1 << 16, device="cuda")
    assert other(torch.zeros(64, 2048, device="cuda")).eq(other.bias).all()
    assert (ones @ ones.T).eq(1 << 16).all()
    restow.sleep(), restow.wake("model"), y.zero_(), graph.replay()
    assert torch.equal(y.cpu(), right) and torch.equal(model(x).cpu(), right)
    """
    run(tmp_path, MODEL_WITH_A_GRAPH + source, *LAUNCH)


def test_a_discarded_cache_lends_its_room_and_a_wake_with_none_loses_nothing(
    tmp_path: Path,
) -> None:
    source = """
    with restow.tag("cache"):
        cache = torch.zeros(600 << 20, dtype=torch.uint8, device="cuda")
    restow.sleep("cache", discard=True)
    other = torch.ones(600 << 20, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        restow.wake("cache")
    del other
    restow.wake("cache"), graph.replay()
    assert cache.fill_(3).min() == 3 and torch.equal(y.cpu(), right)
    """
    run(tmp_path, MODEL_WITH_A_GRAPH + source, *LAUNCH, "--budget", "1G")


def test_cupy_sleeps_too(tmp_path: Path) -> None:
    source = """
        import cupy, restow, restow.cupy
        restow.cupy.install()
        array = cupy.arange(1 << 24)
        restow.sleep()
        assert restow.statistics().reserved_bytes == 0
        restow.wake()
        assert (array == cupy.arange(1 << 24)).all()
    """
    run(tmp_path, source)
