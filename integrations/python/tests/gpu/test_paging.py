"""Programs that need more than the device or the budget has."""

from pathlib import Path

import pytest
from programs import run

LAUNCH = ("-m", "restow")
DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
BLOCKS = """
    import pytest, restow, torch
    block = lambda mib, value: torch.full((mib << 20,), value, dtype=torch.uint8, device="cuda")
    holds = lambda tensor, value: tensor.min() == tensor.max() == value
"""

TRAINING = """
    import torch
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 8)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(8):
        x = torch.randn(8, 64 + step * 37 % 200, 1024, device="cuda")
        loss = (model(x) - x).square().mean()
        loss.backward(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
        print(loss.item().hex())
    print(torch.cuda.max_memory_reserved() <= 1 << 30)
"""


def test_training_in_half_its_memory_gives_the_same_bits(tmp_path: Path) -> None:
    default = run(tmp_path, TRAINING, **DETERMINISTIC).stdout
    ours = run(tmp_path, TRAINING, *LAUNCH, "--budget", "1G", "--overflow", **DETERMINISTIC)
    assert ours.stdout == default.replace("False", "True") != default
    assert ours.stderr.count("now pages") == 1


def test_what_left_comes_back_and_a_full_overflow_loses_nothing(tmp_path: Path) -> None:
    source = """
    tensors = [block(128, value) for value in range(12)]
    assert restow.statistics().overflow_bytes >= 512 << 20
    with pytest.raises(torch.OutOfMemoryError, match=r"budget allows.* overflow allows 1024"):
        block(640, 0)
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))
    del tensors[4:]
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))
    assert restow.statistics().overflow_bytes == 0 < restow.statistics().fetched_bytes
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "1G", "--overflow", "1G")


def test_launches_and_tensors_that_cannot_fit_are_served_from_the_host(tmp_path: Path) -> None:
    source = """
    first, second = block(200, 1), block(200, 2)
    total, huge = first + second, block(600, 4)
    assert holds(total, 3) and holds(huge, 4) and torch.cuda.max_memory_reserved() <= 512 << 20
    del first, second, huge
    assert holds(total, 3) and restow.statistics().overflow_bytes == 0
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "512M", "--overflow")


def test_a_graph_gets_room_and_its_operands(tmp_path: Path) -> None:
    source = """
    tensors, graph = [block(64, value) for value in range(8)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = tensors[1] + tensors[2]
    others = [block(64, 9) for _ in range(8)]
    graph.replay()
    assert holds(total, 3) and torch.cuda.memory_reserved() <= 512 << 20
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "512M", "--overflow")


def test_the_pools_of_graphs_and_a_mempool_are_paged(tmp_path: Path) -> None:
    source = """
    x, graphs, pool = block(64, 1), [], torch.cuda.MemPool()
    for value in range(8):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, (x + value) * 2))
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(64, value) for value in range(12)]
    for value, (graph, result) in 2 * list(enumerate(graphs)):
        graph.replay()
        assert holds(result, 2 + 2 * value) and holds(tensors[value], value)
    assert torch.cuda.max_memory_reserved() <= 512 << 20 < torch.cuda.memory_allocated()
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "512M", "--overflow")


def test_weights_that_fit_when_packed_stop_crossing_the_link(tmp_path: Path) -> None:
    source = """
    weights = [torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(80)]
    step = lambda: torch.stack([weight.view(torch.int16).amax(1) for weight in weights]).cpu()
    first = step()
    assert all(torch.equal(step(), first) for _ in range(8))
    before = restow.statistics()
    assert torch.equal(step(), first) and before.packed_bytes > 0
    assert restow.statistics().crossed_bytes == before.crossed_bytes
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "2300M", "--overflow")


@pytest.mark.parametrize("keeps", [True, False])
def test_a_hidden_access_gets_its_bytes_or_faults(tmp_path: Path, keeps: bool) -> None:
    source = f"""
    import cupy
    hidden, found = block(64, 5), torch.zeros(1, dtype=torch.uint8, device="cuda")
    {keeps} and restow.keep(hidden)
    others = [block(64, 9) for _ in range(16)]
    code = 'extern "C" __global__ void peek(long negated, char *to) {{ *to = *(char *)-negated; }}'
    cupy.RawKernel(code, "peek")((1,), (1,), (-hidden.data_ptr(), found.data_ptr()))
    assert found.item() == 5
    """
    options = ("--budget", "512M", "--overflow")
    ended = run(tmp_path, BLOCKS + source, *LAUNCH, *options, status=0 if keeps else 1)
    assert ("restow.keep" in ended.stderr) != keeps and "AssertionError" not in ended.stderr


def test_small_numbers_among_a_kernels_parameters_name_no_tensor(tmp_path: Path) -> None:
    source = """
    import cupy
    tensors = [block(64, value) for value in range(16)]
    torch.cuda.synchronize()
    kernel = cupy.RawKernel('extern "C" __global__ void idle(int low, int high) {}', "idle")
    before = restow.statistics().fetched_bytes
    for low, high in [(low << 26, high) for low in range(32) for high in range(300)]:
        kernel((1,), (1,), (cupy.int32(low), cupy.int32(high)))
    assert restow.statistics().fetched_bytes == before
    """
    run(tmp_path, BLOCKS + source, *LAUNCH, "--budget", "512M", "--overflow")


def test_cupy_pages_too(tmp_path: Path) -> None:
    source = """
        import cupy, restow, restow.cupy
        restow.cupy.install(budget="512M", overflow=True)
        arrays = [cupy.full(16 << 20, value, "int32") for value in range(16)]
        assert sum(arrays).max() == 120 and restow.statistics().fetched_bytes > 0
    """
    run(tmp_path, source)


@pytest.mark.alone
def test_with_no_budget_a_full_device_pages_and_leaves_room_for_others(tmp_path: Path) -> None:
    source = """
    import cupy
    first = [block(512, value) for value in range(8)]
    rest = [torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
            for _ in range(torch.cuda.mem_get_info()[0] // 2**30 + 1)]
    cupy.cuda.runtime.malloc(1 << 30)
    assert all(holds(tensor, value) for value, tensor in enumerate(first))
    """
    assert run(tmp_path, BLOCKS + source, *LAUNCH, "--overflow").stderr.count("now pages") == 1
