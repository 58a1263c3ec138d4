"""What `cupy.get_default_memory_pool()` returns once restow is CuPy's allocator."""

from collections import Counter
from collections.abc import Callable

import cupy

from ._library import check, library, statistics


class DefaultPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Answers for restow's arrays, and for those that the `earlier` pool made before."""

    def __init__(
        self, earlier: cupy.cuda.MemoryPool, allocate: Callable[[int], object], live: Counter[int]
    ) -> None:
        super().__init__()
        self._earlier, self._live = earlier, live
        self.malloc = allocate
        self.get_limit, self.set_limit = earlier.get_limit, earlier.set_limit

    def used_bytes(self) -> int:
        return int(self._earlier.used_bytes()) + self._live[cupy.cuda.runtime.getDevice()]

    def free_bytes(self) -> int:
        restows = statistics(cupy.cuda.runtime.getDevice())
        on_device = restows.allocated_bytes - restows.overflow_bytes
        return int(self._earlier.free_bytes()) + max(0, restows.reserved_bytes - on_device)

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream: object = None) -> None:
        self._earlier.free_all_blocks(stream)
        check(library().restow_trim(cupy.cuda.runtime.getDevice()))
