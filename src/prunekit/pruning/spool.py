"""Keeping any amount of tensors in a fixed amount of memory."""

import io
import os
import tempfile
from collections.abc import Hashable, Sequence
from typing import IO

import torch
from torch import Tensor

from prunekit.errors import TrainingError

MEMORY_BYTES = 32 * 2**20


class Spool:
    """What exceeds `MEMORY_BYTES` goes to a temporary file that has no name, so even a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._held: dict[Hashable, list[Tensor]] = {}
        self._spilled: dict[Hashable, tuple[int, int]] = {}
        self._room = MEMORY_BYTES
        self._file: IO[bytes] | None = None

    def put(self, key: Hashable, tensors: Sequence[Tensor]) -> None:
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        size = sum(tensor.numel() * tensor.element_size() for tensor in copies)
        if size <= self._room:
            self._held[key], self._room = copies, self._room - size
            return
        data = io.BytesIO()
        torch.save(copies, data)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="prunekit-")  # noqa: SIM115
            self._spilled[key] = self._file.seek(0, os.SEEK_END), self._file.write(data.getbuffer())
            self._file.flush()
        except OSError as error:
            raise TrainingError(
                f"The calibration samples cannot be kept in {tempfile.gettempdir()}: {error}. "
                "Point TMPDIR at a disk with more room, or calibrate on fewer samples."
            ) from error

    def get(self, key: Hashable) -> list[Tensor]:
        """What was put under `key`; nothing if nothing was."""
        if self._file is None or key not in self._spilled:
            return self._held.get(key, [])
        start, size = self._spilled[key]
        self._file.seek(start)
        # Written by this process a moment ago, and it may hold the user's tensor subclasses.
        return torch.load(io.BytesIO(self._file.read(size)), weights_only=False)

    def close(self) -> None:
        file, self._file, self._held, self._spilled = self._file, None, {}, {}
        if file:
            file.close()
