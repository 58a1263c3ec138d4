"""PyTorch's allocator settings, as they stand under restow.

restow's memory is virtual, as that of ``expandable_segments`` is. Libraries look for that setting
to learn whether they have virtual memory, and switch it off while they need memory with a legacy
IPC handle. So Python code finds the setting on, and switching it off hands requests to PyTorch's
allocator. That allocator is not told that the setting is on, so private pools keep plain memory.
"""

import os
import re
from collections.abc import Callable
from types import ModuleType

from ._library import say

# PyTorch reads the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ON = "expandable_segments:True"
# Tells a child process that restow, and not the user, put `_ON` at the end of the variables.
_ADDED = "RESTOW_ADDED_EXPANDABLE_SEGMENTS"
_NCCL_HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"


def _switch_in(settings: str) -> bool | None:
    """What some settings say of ``expandable_segments``, if anything."""
    values = re.findall(r"expandable_segments\s*:\s*(\w+)", settings)
    return values[-1] == "True" if values else None


def _with_switch_on(settings: str) -> str:
    return settings if _switch_in(settings) is not None else f"{settings},{_ON}".lstrip(",")


def _current() -> str:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def prepare() -> None:
    """Takes out of the environment what PyTorch should not read under restow."""
    was_added = os.environ.pop(_ADDED, None) is not None
    if re.search(r"backend\s*:\s*cudaMallocAsync", _current()):
        say("this program asks for backend:cudaMallocAsync, and runs on restow instead")
    for name in filter(os.environ.__contains__, _VARIABLES):
        settings = os.environ[name].removesuffix(_ON if was_added else "")
        settings = re.sub(r"backend\s*:\s*\w+\s*,?", "", settings).strip(", ")
        if settings:
            os.environ[name] = settings
        else:
            del os.environ[name]
    # PyTorch does the same under expandable segments, whose memory comes and goes unseen by NCCL.
    if os.environ.get(_NCCL_HOOK, "0").lower() not in ("0", "n", "no", "f", "false"):
        say(f"{_NCCL_HOOK} needs memory that is not virtual, so it is switched off")
        os.environ[_NCCL_HOOK] = "0"


def follow(torch: ModuleType, allow_virtual_memory: Callable[[bool], None]) -> None:
    """Shows the setting as on, and reports each time that the program switches it."""
    at_first = _current()
    is_on = _switch_in(at_first) is not False
    if not is_on:
        say(
            "expandable_segments:False is set, so PyTorch's own allocator serves until that is True"
        )
        allow_virtual_memory(False)
    elif _switch_in(at_first) is None:
        os.environ[_ADDED] = "1"
        for name in _VARIABLES:
            before, os.environ[name] = os.environ.get(name), _with_switch_on(at_first)
            # PyTorch reads the C library's copy of the environment, which stays as it was.
            os.unsetenv(name) if before is None else os.putenv(name, before)
        os.unsetenv(_ADDED)

    def note(settings: str) -> None:
        nonlocal is_on
        if (switch := _switch_in(settings)) is not None:
            allow_virtual_memory(is_on := switch)

    def change_and_follow(settings: str) -> None:
        change(re.sub(r"expandable_segments\s*:\s*True\s*,?", "", settings).strip(", "))
        note(settings)

    def follow_the_variables() -> None:
        """The program may set them at any time before CUDA starts."""
        if _current() != _with_switch_on(at_first):
            note(_current())

    change = torch._C._accelerator_setAllocatorSettings
    torch.cuda._lazy_call(follow_the_variables)
    torch._C._accelerator_setAllocatorSettings = change_and_follow
    # Older releases have no way to read the settings.
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        torch._C._accelerator_getAllocatorSettings = lambda: (
            _with_switch_on(read()) if is_on else read()
        )
