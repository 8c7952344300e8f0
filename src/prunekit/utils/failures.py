"""Telling a model that does not take an input from a machine that has failed.

prunekit often tries a run that may not work, and goes on without it. That is right only for the model's own errors:
a pass that was dropped for want of memory would freeze a group, or hide a path, in silence.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_ADVICE = (
    "This was one of prunekit's extra passes, which run a copy of the model. Free some memory, or lower the batch "
    "size or the size of example_input, and run again."
)
# Only CUDA's allocator has an error class. These are in the messages of the CPU's, of MPS's and of CUDA's libraries.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.EIO)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def raise_machine_failure(error: BaseException) -> None:
    """Raise `error`, or its cause, if memory, a device, a disk or another rank is at fault. Call it in an `except`."""
    if is_out_of_memory(error):
        if not isinstance(error, MemoryError) and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        raise error
    if isinstance(error, torch.AcceleratorError | getattr(torch.distributed, "DistError", torch.AcceleratorError)):
        raise error
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        raise error
    if error.__cause__:
        raise_machine_failure(error.__cause__)


@contextmanager
def suppress_model_errors(kind: type[Exception] = Exception) -> Iterator[None]:
    """As `contextlib.suppress`, for a run that the model may refuse."""
    try:
        yield
    except kind as error:
        raise_machine_failure(error)
