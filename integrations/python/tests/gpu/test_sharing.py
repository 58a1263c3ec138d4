"""Tensors that are sent to other processes."""

from pathlib import Path

import pytest
from programs import run

PROGRAM = """
    import torch, torch.multiprocessing
    block = lambda mib, value: torch.full((mib << 20,), value, dtype=torch.uint8, device="cuda")

    def answer(requests, answers):
        early = block(8, 1)
        while (tensor := requests.get()) is not None:
            value = int(tensor.max())
            tensor += early[0]
            torch.cuda.synchronize()
            del tensor
            answers.put(value)

    if __name__ == "__main__":
        INSTALL
        context = torch.multiprocessing.get_context("spawn")
        requests, answers = context.Queue(), context.Queue()
        child = context.Process(target=answer, args=(requests, answers), daemon=True)
        child.start()
        torch.cuda.set_per_process_memory_fraction((700 << 20) / torch.cuda.mem_get_info()[1])
        tensors = [block(mib, 3) for mib in (100, 200, 100, 200)]
        del tensors[::2]
        tensors += [block(190, 3), block(1, 3)[:5].clone(), tensors[0][1000:2000]]
        for tensor in tensors:
            before = int(tensor.max())
            requests.put(tensor)
            assert answers.get(timeout=60) == before and tensor.min() == before + 1
        del tensors, tensor
        # What the receiver has let go is freed, or this would run out of memory.
        for value in range(20):
            requests.put(block(200, value))
            assert answers.get(timeout=60) == value
        requests.put(None), child.join()
"""


@pytest.mark.parametrize(
    ("launcher", "install"),
    [(("-m", "restow"), ""), ((), "import restow.torch; restow.torch.install()")],
)
def test_small_large_and_stitched_tensors_are_shared(
    tmp_path: Path, launcher: tuple[str, ...], install: str
) -> None:
    run(tmp_path, PROGRAM.replace("INSTALL", install), *launcher)
