"""Keeping any amount of tensors in a fixed amount of memory."""

import contextlib
import os
import tempfile
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prunekit.errors import TrainingError

MEMORY_BYTES = 4 * 2**20


class _Spilled(NamedTuple):
    start: int
    shape: torch.Size
    dtype: torch.dtype
    kind: type[Tensor]  # with its attributes, for such subclasses as torchvision's BoundingBoxes
    attributes: dict[str, Any]


class TensorDiskCache:
    """Tensors by key. What exceeds `memory_bytes` goes to a nameless temporary file, so a kill leaves nothing."""

    def __init__(self, memory_bytes: int | None = None) -> None:
        self._entries: dict[Hashable, list[Tensor | _Spilled]] = {}
        self._room = MEMORY_BYTES if memory_bytes is None else memory_bytes
        self._file: Any = None

    def put(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        self._entries[key] = [self._store(tensor.detach()) for tensor in tensors]

    def _store(self, tensor: Tensor) -> Tensor | _Spilled:
        size = tensor.numel() * tensor.element_size()
        if size <= max(self._room, 0) or tensor.layout != torch.strided:
            self._room -= size
            return tensor.to("cpu", copy=True)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="prunekit-")  # noqa: SIM115
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(_bytes_of(tensor.as_subclass(Tensor).cpu().contiguous()))
            self._file.flush()
        except OSError as error:
            raise TrainingError(
                f"The calibration samples cannot be kept in {tempfile.gettempdir()}: {error}. "
                "Point TMPDIR at a disk with more room, or calibrate on fewer samples."
            ) from error
        return _Spilled(start, tensor.shape, tensor.dtype, type(tensor), dict(vars(tensor)))

    def get(self, key: Hashable) -> list[Tensor]:
        """What was put under `key`, on the CPU; nothing if nothing was."""
        return [self._read(entry) if isinstance(entry, _Spilled) else entry for entry in self._entries.get(key, [])]

    def read_into(self, key: Hashable, tensor: Tensor) -> None:
        """Fill a contiguous CPU tensor with the one tensor under `key`."""
        (entry,) = self._entries[key]
        if isinstance(entry, _Spilled):
            self._fill(tensor, entry)
        else:
            tensor.copy_(entry)

    def _fill(self, tensor: Tensor, entry: _Spilled) -> None:
        self._file.seek(entry.start)
        self._file.readinto(_bytes_of(tensor))

    def _read(self, entry: _Spilled) -> Tensor:
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._fill(tensor, entry)
        tensor = tensor.as_subclass(entry.kind)
        vars(tensor).update(entry.attributes)
        return tensor

    def close(self) -> None:
        file, self._file, self._entries = self._file, None, {}
        if file:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
