"""Work on several streams. Other processes on the GPU would hide these races."""

import time

import cupy
import pytest
import torch
from tensors import EVICTS_ALL, LONG_KERNEL, MIB, block, leave_room
from torch import cuda

pytestmark = pytest.mark.alone


@pytest.fixture(autouse=True)
def load_the_kernels() -> None:
    """Loading a kernel waits for the device, which would hide a race too."""
    cuda._sleep(1), block(1).copy_(block(1, 1))
    cuda.synchronize(), cuda.empty_cache()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_side_streams_work_is_safe_from_reuse(is_recorded: bool) -> None:
    side, copy = cuda.Stream(), block(64)
    with cuda.stream(cuda.current_stream() if is_recorded else side):
        source = block(64, 1)
    cuda.synchronize()
    with cuda.stream(side):
        cuda._sleep(LONG_KERNEL)
        copy.copy_(source)
    if is_recorded:
        source.record_stream(side)
    address = source.data_ptr()
    del source
    others = [block(64, 2) for _ in range(2)]
    # To evict the source, a launch waits for its readers. Its address is then free to take.
    assert address not in [it.data_ptr() for it in others] or (EVICTS_ALL and side.query())
    cuda.synchronize()
    reserved = cuda.memory_reserved()
    others.append(block(64, 2))
    assert EVICTS_ALL or cuda.memory_reserved() == reserved
    assert copy.eq(1).all()


@pytest.mark.parametrize("size", [512, MIB, 64 * MIB])
def test_a_third_stream_gets_nothing_that_a_second_still_reads(size: int) -> None:
    maker, loader = cuda.Stream(), cuda.Stream()
    copy = torch.zeros(size, dtype=torch.uint8, device="cuda")
    with cuda.stream(maker):
        sources = [torch.ones_like(copy) for _ in range(12)]
    cuda.synchronize()
    cuda._sleep(LONG_KERNEL), copy.copy_(sources[0])
    while sources:
        del sources[0]
    with cuda.stream(loader):
        batches = [torch.full_like(copy, 7) for _ in range(24)]
        loader.synchronize()
    assert batches and copy.eq(1).all()


@pytest.mark.figures
def test_streams_take_turns_with_the_same_memory() -> None:
    reserved = cuda.memory_reserved()
    for _ in range(8):
        with cuda.stream(cuda.Stream()):
            block(16)
        cuda.synchronize()
    assert cuda.memory_reserved() <= reserved + 16 * MIB


@pytest.mark.parametrize("lowers_the_fraction", [False, True])
def test_nothing_is_unmapped_under_a_side_streams_work(lowers_the_fraction: bool) -> None:
    host, reserved = torch.empty(64 * MIB, dtype=torch.uint8).pin_memory(), cuda.memory_reserved()
    source = block(64, 1)
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        cuda._sleep(LONG_KERNEL), host.copy_(source, non_blocking=True)
    del source
    leave_room(-32) if lowers_the_fraction else cuda.empty_cache()
    assert EVICTS_ALL or cuda.memory_reserved() == reserved
    cuda.synchronize()
    assert host.eq(1).all()


def test_a_stream_may_be_destroyed_after_it_has_allocated() -> None:
    raw = cupy.cuda.runtime.streamCreateWithFlags(1)
    with cuda.stream(cuda.ExternalStream(raw)):
        kept = block(64, 1)
        block(8)
    cuda.synchronize(), cupy.cuda.runtime.streamDestroy(raw)
    del kept
    other = block(256, 2)
    cuda.empty_cache()
    assert other.eq(2).all()


def test_a_green_contexts_stream_is_waited_for() -> None:
    context, source, copy = cuda.green_contexts.GreenContext.create(16, 0), block(64, 1), block(64)
    with cuda.stream(green := context.Stream()):
        cuda._sleep(1), cuda.synchronize()
        cuda._sleep(LONG_KERNEL), copy.copy_(source), block(64)
    source.record_stream(green)
    del source
    others = [block(64, 2) for _ in range(4)]
    cuda.empty_cache(), green.synchronize()
    assert others and copy.eq(1).all()


@pytest.mark.figures
def test_empty_cache_with_nothing_cached_does_not_wait() -> None:
    kept, side = block(8), cuda.Stream()
    with cuda.stream(side):
        cuda._sleep(10 * LONG_KERNEL)
    cuda.empty_cache()
    assert not side.query() and kept.is_cuda


@pytest.mark.figures
def test_memory_that_was_idle_at_its_free_is_not_held_by_a_later_kernel() -> None:
    first, second = cuda.Stream(), cuda.Stream()
    leave_room(600)
    with cuda.stream(first):
        tensor = block(512)
        cuda.synchronize()
        del tensor
        cuda._sleep(10 * LONG_KERNEL)
    with cuda.stream(second):
        block(512)
    assert not first.query()


def test_another_librarys_graphs_share_their_temporaries() -> None:
    stream, given, result, graphs = cupy.cuda.Stream(non_blocking=True), block(64, 1), block(64), []
    given * 2, cuda.synchronize(), cuda.empty_cache(), leave_room(100)
    with cuda.stream(cuda.ExternalStream(stream.ptr)):
        for factor in range(4):
            stream.begin_capture(), result.copy_(given * factor)
            graphs.append(stream.end_capture())
        block(64)
    graphs[3].launch(stream), stream.synchronize()
    assert result.min() == result.max() == 3


def test_a_dropped_tensor_that_a_graph_writes_goes_to_no_other_stream() -> None:
    graph = cuda.CUDAGraph()
    with cuda.stream(cuda.Stream()):
        scratch = block(64)
    with cuda.graph(graph):
        scratch.fill_(2)
    del scratch
    cuda.synchronize()
    others = [block(64, 7) for _ in range(4)]
    graph.replay()
    assert all(other.eq(7).all() for other in others)


def test_another_librarys_capture_is_unharmed_and_keeps_its_temporaries() -> None:
    stream, given, unrelated = cupy.cuda.Stream(non_blocking=True), block(64, 1), block(64)
    (given + 1) * 2, cuda.synchronize(), cuda.empty_cache()
    stream.begin_capture()
    del unrelated
    with cuda.stream(cuda.ExternalStream(stream.ptr)):
        result = (given + 1) * 2
    graph = stream.end_capture()
    cuda.empty_cache()
    others = [block(64, 7) for _ in range(4)]
    cuda.synchronize(), graph.launch(stream), stream.synchronize()
    assert result.eq(4).all() and all(other.eq(7).all() for other in others)

    cuda.empty_cache()
    reserved, deadline = cuda.memory_reserved(), time.monotonic() + 10
    del graph
    while not EVICTS_ALL and cuda.memory_reserved() > reserved - 64 * MIB:
        assert time.monotonic() < deadline
        cuda.empty_cache()
