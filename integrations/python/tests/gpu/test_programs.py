"""Whole programs, under `python -m restow` and without it."""

from pathlib import Path

import pytest
from programs import run

LAUNCH = ("-m", "restow")

TRAINING = """
    import torch
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(30):
        x = torch.randn(32, 64 + step * 37 % 400, 512, device="cuda")
        loss = (model(x) - x).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        print(loss.item().hex())
"""

SPIKE = """
    import sys, torch, restow
    def step():
        assert torch.ones(16 << 20, device="cuda").mul(2).max() == 2
    step()
    held = torch.empty(HELD, dtype=torch.uint8, device="cuda")
    spike = torch.full((1 << 30,), 3, dtype=torch.uint8, device="cuda")
    assert restow.statistics().overflow_bytes == 1 << 30
    assert spike.add_(1).min() == 4
    del spike
    step()
    after = torch.ones(16 << 20, device="cuda")
    assert restow.statistics().overflow_bytes == 0
"""


def test_losses_are_the_defaults_bit_for_bit_and_a_journal_is_kept(tmp_path: Path) -> None:
    default, ours = (
        run(tmp_path, TRAINING, *launcher, CUBLAS_WORKSPACE_CONFIG=":4096:8").stdout
        for launcher in [(), (*LAUNCH, "--journal", "journal")]
    )
    assert default == ours and len(set(ours.split())) == 30
    journal = (tmp_path / "journal").read_text()
    assert journal.startswith("# restow journal 2") and "\nt " in journal and journal[-1] == "\n"


def test_a_forked_process_has_a_journal_of_its_own(tmp_path: Path) -> None:
    source = """
        import os, torch
        child = os.fork()
        torch.empty(1024 if child else 2048, dtype=torch.uint8, device="cuda")
        if child:
            print(os.wait()[0])
    """
    child = run(tmp_path, source, *LAUNCH, "--journal", "j").stdout.strip()
    assert " 1024 " in (tmp_path / "j").read_text()
    assert " 2048 " in (tmp_path / f"j.pid{child}").read_text()


def test_a_spike_past_the_budget_overflows(tmp_path: Path) -> None:
    options = ("--budget", "1GiB", "--overflow", "2GiB")
    ended = run(tmp_path, SPIKE.replace("HELD", "512 << 20"), *LAUNCH, *options)
    assert ended.stderr.count("restow: warning") == 1


@pytest.mark.alone
def test_a_spike_past_the_device_overflows(tmp_path: Path) -> None:
    source = SPIKE.replace("HELD", "torch.cuda.mem_get_info()[0] - (512 << 20)")
    assert run(tmp_path, source, *LAUNCH, "--overflow", "2GiB").stderr.count("restow: warning") == 1


def test_installing_too_late_is_an_error(tmp_path: Path) -> None:
    source = "import torch, restow.torch; torch.ones(1).cuda(); restow.torch.install()"
    assert "install() earlier" in run(tmp_path, source, status=1).stderr


def test_cupy(tmp_path: Path) -> None:
    source = """
        import cupy, pytest, restow, restow.cupy
        restow.cupy.install(budget="256MiB")
        for _ in range(20):
            with cupy.cuda.Stream(non_blocking=True):
                array = cupy.ones(16 << 20, dtype="int32")
                assert int((array + 1).sum()) == 32 << 20
        assert restow.statistics().allocated_bytes == 64 << 20
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(200 << 20, dtype="uint8")
        del array
        assert cupy.zeros(200 << 20, dtype="uint8").max() == 0
        with cupy.cuda.Stream.ptds, pytest.raises(restow.RestowError, match="each thread"):
            cupy.empty(1)
    """
    run(tmp_path, source)


def test_a_cupy_graph_writes_no_array_that_was_made_after_it(tmp_path: Path) -> None:
    source = """
        import cupy, restow.cupy
        restow.cupy.install()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            ones = cupy.ones(8 << 20, "float32")
            ones + ones
            stream.begin_capture()
            threes = (ones + ones) + ones
            graph = stream.end_capture()
        stream.synchronize()
        others = [cupy.full(8 << 20, 7, "float32") for _ in range(12)]
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        assert (threes == 3).all() and all((other == 7).all() for other in others)
    """
    run(tmp_path, source)
