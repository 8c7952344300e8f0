"""What differs between the CPU, CUDA and other accelerators, and choosing GPUs on a shared machine."""

import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch

from prunekit.errors import ConfigError
from prunekit.utils.options import check_whole
from prunekit.utils.torch_compat import is_lost_to_fork


class _Card(NamedTuple):
    uuid: str
    used: int
    model: str


def least_busy_gpus(k: int = 1) -> list[int]:
    """The `k` visible GPUs with the least memory in use, as indices for `Trainer(devices=...)`, in rising order.

    Indices count the GPUs that `CUDA_VISIBLE_DEVICES` leaves, as torch does. CUDA is not initialised, so a notebook
    can still fork its ranks. Call it once, before they start: under `strategy="ddp"` each rank runs the script again,
    and would see its siblings' memory.
    """
    check_whole("k", k, least=1)
    visible = torch.cuda.device_count()
    if visible < k:
        raise ConfigError(
            f"Asked for {k} GPUs, but {visible} are visible. Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    cards = _listed_cards()
    used = [card.used for card in _in_cuda_order(cards)]
    if len(used) != visible:
        used = _ask_cuda_in_child(visible, {card.uuid: card.used for card in cards})
    return sorted(sorted(range(visible), key=used.__getitem__)[:k])


def _listed_cards() -> list[_Card]:
    """The cards that nvidia-smi knows, in the order of the PCI bus; none if it fails, or lacks a figure."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.used,name", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        rows = (line.split(",") for line in table.strip().splitlines())
        return [_Card(uuid.strip(), int(mebibytes) << 20, ",".join(model)) for uuid, mebibytes, *model in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def _in_cuda_order(cards: list[_Card]) -> list[_Card]:
    """The visible cards as CUDA numbers them, as far as the environment tells."""
    # By default CUDA puts the fastest model first, and only it knows which that is.
    in_bus_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.model for card in cards}) == 1
    by_number = {str(number): card for number, card in enumerate(cards)} if in_bus_order else {}
    ordered = []
    for entry in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_number)).split(",")):
        by_uuid = (card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry))
        if (card := by_number.get(entry) or next(by_uuid, None)) is None:
            break
        ordered.append(card)
    return ordered


def _ask_cuda_in_child(visible: int, by_uuid: dict[str, int]) -> list[int]:
    if not torch.cuda.is_initialized() and "fork" in multiprocessing.get_all_start_methods():
        # Where CUDA fails in a forked child, it would in forked ranks too, so asking here loses nothing.
        with suppress(RuntimeError), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(_ask_cuda, visible, by_uuid).result()
    return _ask_cuda(visible, by_uuid)


def _ask_cuda(visible: int, by_uuid: dict[str, int]) -> list[int]:
    """Bytes in use on each card. nvidia-smi's figure comes first, since CUDA's own takes a context's memory."""
    used = []
    for index in range(visible):
        uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        if uuid in by_uuid:
            used.append(by_uuid[uuid])
        else:
            free, total = torch.cuda.mem_get_info(index)
            used.append(total - free)
    return used


def accelerator_in_use() -> str | None:
    """The type of this process's accelerator, such as "cuda", if a tensor can be on it. Asking does not start it."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    backend = torch.get_device_module(device.type)
    if hasattr(backend, "is_initialized"):
        return device.type if backend.is_initialized() else None
    return device.type if not is_lost_to_fork(backend) and backend.is_available() else None


def synchronize(device: torch.device) -> None:
    """Wait for the work of all the device's streams."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
