"""Where samples, activations and rows wait: on their device while it has room, and else in a temporary file."""

import contextlib
import math
import os
import shutil
import tempfile
from typing import Any

import torch
from torch import Tensor

from prunekit.errors import TrainingError

CPU_BYTES = 2**20  # beyond them the system's file cache does as well, and gives way when memory is short
_UNKNOWN_DEVICE_BYTES = 3 * 2**30
_MOST_OPTIONAL_FILE_BYTES = 8 * 2**30


def available_memory(device: torch.device) -> float:
    """The bytes that are free on an accelerator; on the CPU, all that the machine has."""
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    backend = torch.get_device_module(device.type)
    return backend.mem_get_info(device)[0] if hasattr(backend, "mem_get_info") else _UNKNOWN_DEVICE_BYTES


class TensorStore:
    """Keeps a copy of a tensor for as long as its `Stored` lives. The file has no name, so a kill leaves nothing."""

    def __init__(self, device: torch.device) -> None:
        self.room = CPU_BYTES if device.type == "cpu" else available_memory(device) / 3
        self._file: Any = None
        self._end = 0
        self._gaps: list[tuple[int, int]] = []  # the start and the size of each stretch that can be written again

    def put(self, tensor: Tensor) -> "Stored":
        return Stored(self, tensor.detach())

    def has_spare(self, size: int) -> bool:
        """Whether there is room for bytes that only save time."""
        in_use = self._end - sum(gap for _, gap in self._gaps)
        return size <= self.room or in_use + size <= min(_MOST_OPTIONAL_FILE_BYTES, (self._end + _free_disk()) / 4)

    def check_room(self, size: int) -> None:
        """Raise, ahead of the work, unless this many more bytes can be kept."""
        if size > self.room + (free := _free_disk()):
            raise _no_room(f"it needs {size / 1e6:,.0f} MB more, and {free / 1e6:,.0f} MB are free")

    def write(self, tensor: Tensor) -> int:
        """Returns where the contiguous CPU tensor starts in the file."""
        start = self._claim(tensor.nbytes)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="prunekit-")  # noqa: SIM115
            self._file.seek(start)
            self._file.write(_bytes_of(tensor))
            self._file.flush()
        except OSError as error:
            raise _no_room(str(error)) from error
        return start

    def read(self, start: int, into: Tensor) -> None:
        self._file.seek(start)
        self._file.readinto(_bytes_of(into))

    def release(self, start: int, size: int) -> None:
        self._gaps.append((start, size))

    def _claim(self, size: int) -> int:
        """Pages that the file already has are written several times faster than new ones."""
        gaps, self._gaps = sorted(self._gaps), []
        merged: list[tuple[int, int]] = []
        for start, length in gaps:
            if merged and sum(merged[-1]) == start:
                merged[-1] = merged[-1][0], merged[-1][1] + length
            else:
                merged.append((start, length))
        position = next((at for at, (_, length) in enumerate(merged) if length >= size), None)
        if position is None:
            start, self._end = self._end, self._end + size
        else:
            start, length = merged[position]
            merged[position] = start + size, length - size
        self._gaps += [gap for gap in merged if gap[1]]
        return start

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()


class Stored:
    """One tensor in a store. It comes back on its device, with its class and the order of its axes in memory."""

    def __init__(self, store: TensorStore, tensor: Tensor) -> None:
        self._store, self._bytes, self._start = store, 0, None
        size = tensor.numel() * tensor.element_size()
        if size <= max(store.room, 0) or tensor.layout != torch.strided:
            self._tensor, self._bytes = tensor.clone(), size
            store.room -= size
            return
        self._device, self._kind, self._attributes = tensor.device, type(tensor), dict(vars(tensor))
        strides = tensor.stride()
        self._order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis] or -math.inf)
        values = tensor.as_subclass(Tensor).permute(self._order).cpu().contiguous()
        self._start, self._bytes, self._shape, self._dtype = store.write(values), size, values.shape, values.dtype

    def load(self, *, to_write: bool = False) -> Tensor:
        if self._start is None:
            return self._tensor.clone() if to_write else self._tensor
        values = torch.empty(self._shape, dtype=self._dtype, device="cpu")
        self._store.read(self._start, values)
        tensor = values.to(self._device).movedim(list(range(values.ndim)), self._order).as_subclass(self._kind)
        vars(tensor).update(self._attributes)
        return tensor

    def __del__(self) -> None:
        if self._start is None:
            self._store.room += self._bytes
        else:
            self._store.release(self._start, self._bytes)


def _free_disk() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError as error:
        raise _no_room(str(error)) from error


def _no_room(cause: str) -> TrainingError:
    return TrainingError(
        f"The calibration cannot keep its samples and rows in {tempfile.gettempdir()}: {cause}. "
        "Point TMPDIR at a disk with more room, or calibrate on fewer samples. Nothing was changed."
    )


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
