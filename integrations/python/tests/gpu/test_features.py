"""What PyTorch's own allocator does, in a process that has restow."""

import pickle
from pathlib import Path

import cupy
import pytest
import torch
from tensors import EVICTS_ALL, MIB, block, leave_room
from torch import Tensor, cuda, nn

import restow


@pytest.mark.figures
def test_statistics_peaks_and_empty_cache() -> None:
    assert cuda.get_allocator_backend() == "restow"
    cuda.reset_peak_memory_stats()
    cuda.reset_accumulated_memory_stats()
    allocated, reserved = cuda.memory_allocated(), cuda.memory_reserved()
    large, small = block(256), torch.empty(1, device="cuda")
    assert cuda.memory_allocated() == allocated + 256 * MIB + 512
    del large, small
    assert cuda.memory_allocated() == allocated and cuda.memory_reserved() >= 256 * MIB
    cuda.empty_cache()
    assert cuda.memory_reserved() == reserved and cuda.max_memory_reserved() >= 256 * MIB
    assert cuda.max_memory_allocated() == allocated + 256 * MIB + 512
    stats = cuda.memory_stats()
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 2
    assert stats["requested_bytes.all.freed"] == 256 * MIB + 4
    cuda.reset_peak_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (allocated, reserved)
    assert "Allocated memory" in cuda.memory_summary()
    assert sum(segment["total_size"] for segment in cuda.memory_snapshot()) == reserved


@pytest.mark.figures
def test_out_of_memory_has_our_figures_and_is_survived() -> None:
    kept, failures = block(8, 1), cuda.memory_stats()["num_ooms"]
    for size in (cuda.mem_get_info()[1] + MIB, 1 << 50):
        with pytest.raises(
            torch.OutOfMemoryError, match=r"CUDA out of memory.* GPU 0 has .* in all. restow: "
        ):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    assert cuda.memory_stats()["num_ooms"] == failures + 2
    assert (kept + block(8, 2)).eq(3).all()


@pytest.mark.figures
def test_the_fraction_holds_and_holes_are_stitched_under_it() -> None:
    leave_room(1024)
    blocks = [block(64, value) for value in range(16)]
    with pytest.raises(torch.OutOfMemoryError, match=r"MiB. The memory fraction allows"):
        block(128)
    del blocks[::2]
    stitched = block(440, 99)
    assert [(int(it.min()), int(it.max())) for it in blocks] == [(n, n) for n in range(1, 16, 2)]
    assert (stitched.min(), stitched.max()) == (99, 99)


def test_cudnn_benchmark_also_with_little_room() -> None:
    layer, images = nn.Conv2d(64, 64, 3).cuda(), torch.randn(32, 64, 56, 56, device="cuda")
    expected = layer(images).detach()
    cuda.empty_cache()
    leave_room(256)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        found = layer(images[:31])
        found.sum().backward()
    torch.testing.assert_close(found, expected[:31], atol=1e-2, rtol=1e-2)


def test_a_graph_keeps_its_memory_and_is_counted() -> None:
    graph, given = cuda.CUDAGraph(), block(32, 1)
    allocated = cuda.memory_allocated()
    with cuda.graph(graph):
        result = (given + 1) * 2
    assert cuda.memory_allocated() >= allocated + 32 * MIB
    assert EVICTS_ALL or cuda.memory_reserved() >= restow.statistics().reserved_bytes + 64 * MIB
    others = [block(32, 7) for _ in range(4)]
    given.fill_(4)
    graph.replay()
    assert result.eq(10).all() and all(other.eq(7).all() for other in others)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(mode: str) -> None:
    def function(x: Tensor, weight: Tensor) -> Tensor:
        hidden = (x @ weight).relu()
        # Two graphs, so that one's memory is checkpointed for the other.
        torch._dynamo.graph_break()
        return hidden.sin().sum() if x.shape[0] == 64 else hidden.cos().sum()

    compiled = torch.compile(function, mode=mode, dynamic=False)
    weight = torch.randn(256, 256, device="cuda", requires_grad=True)
    for rows in [64] * 4 + [32] * 4 + [64]:
        x, gradients = torch.randn(rows, 256, device="cuda"), []
        for run in (compiled, function):
            weight.grad = None
            run(x, weight).backward()
            gradients.append(weight.grad.clone())
        torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)
    if mode == "reduce-overhead":
        assert any(segment["segment_pool_id"] != (0, 0) for segment in cuda.memory_snapshot())


def test_data_loader_workers() -> None:
    before_the_fork = block(1, 1)
    loader = torch.utils.data.DataLoader(range(100), 10, num_workers=2, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader) == 4950
    assert before_the_fork.eq(1).all()


def test_ddp_over_nccl() -> None:
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    layer = nn.Linear(2048, 2048).cuda()
    parallel = nn.parallel.DistributedDataParallel(layer)
    for _ in range(3):
        parallel(torch.ones(4, 2048, device="cuda")).sum().backward()
    assert layer.weight.grad.eq(12).all()
    torch.distributed.destroy_process_group()


def test_the_profiler_sees_allocations() -> None:
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, profile_memory=True) as profile:
        block(8)
    assert max(event.device_memory_usage for event in profile.events()) == 8 * MIB


@pytest.mark.figures
def test_a_snapshot_shows_each_tensor_at_its_address() -> None:
    leave_room(720)
    tensors = [block(mib) for mib in (100, 300, 100, 200)]
    del tensors[::2]
    tensors += [block(150), block(20)]
    segments = cuda.memory_snapshot()
    blocks = [it for segment in segments for it in segment["blocks"]]
    live = {it["address"]: it["size"] for it in blocks if it["state"] == "active_allocated"}
    assert all(live[tensor.data_ptr()] == tensor.nbytes for tensor in tensors)
    assert sum(it["size"] for it in blocks) == cuda.memory_reserved()


@pytest.mark.figures
def test_the_history_has_stacks_and_unwinds_as_the_viewer_does(tmp_path: Path) -> None:
    leave_room(720)
    cuda.memory._record_memory_history(stacks="python")
    tensors = [block(mib) for mib in (100, 300, 100, 200)]
    del tensors[::2]
    block(150), cuda.empty_cache()
    cuda.memory._dump_snapshot(tmp_path / "snapshot")
    cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot").read_bytes())
    trace = snapshot["device_traces"][0]
    made = [it for it in trace if it["action"] == "alloc"]
    assert [it["size"] // MIB for it in made] == [100, 300, 100, 200, 150]
    assert all(it["frames"][0]["name"] == "block" for it in made)
    assert cuda._memory_viz.trace_plot(snapshot) and cuda._memory_viz.segsum(snapshot)

    def units(address: int, size: int) -> set[int]:
        return set(range(address // 512, (address + size) // 512))

    mapped = set().union(*(units(it["address"], it["total_size"]) for it in snapshot["segments"]))
    for event in reversed(trace):
        touched = units(event.get("addr", 0), event["size"])
        if event["action"] == "segment_unmap":
            assert not touched & mapped
            mapped |= touched
        else:
            assert touched <= mapped
            mapped -= touched if event["action"] == "segment_map" else set()


def test_with_expandable_segments_off_memory_has_a_legacy_handle() -> None:
    assert cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    plain = block(4)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    ours = restow.statistics().allocated_bytes
    virtual = block(4)
    assert cupy.cuda.runtime.ipcGetMemHandle(plain.data_ptr())
    assert restow.statistics().allocated_bytes == ours + virtual.nbytes


def test_pieces_can_be_registered_for_rdma() -> None:
    from cuda.bindings import driver

    tensor = block(4)
    rdma = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    assert driver.cuPointerGetAttribute(rdma, tensor.data_ptr()) == (0, True)


def test_caching_can_be_switched_off() -> None:
    cached, reserved = block(4, 1), cuda.memory_reserved()
    cuda.memory.caching_allocator_enable(False)
    uncached = block(64, 2)
    cuda.memory.caching_allocator_enable(True)
    assert EVICTS_ALL or cuda.memory_reserved() == reserved
    assert (cached + uncached[: 4 * MIB]).eq(3).all()


@pytest.mark.figures
def test_a_mem_pool_lends_its_memory_when_the_rest_is_full() -> None:
    pool, ours = cuda.MemPool(use_on_oom=True), restow.statistics().allocated_bytes
    with cuda.use_mem_pool(pool):
        address = block(64).data_ptr()
    assert restow.statistics().allocated_bytes == ours
    leave_room(4)
    assert block(64).data_ptr() == address
