"""Choosing GPUs on a shared machine."""

import subprocess

import torch

from prunekit.errors import ConfigError
from prunekit.utils.options import check_whole


def least_busy_gpus(k: int = 1) -> list[int]:
    """The `k` visible GPUs with the least memory in use, as indices for `Trainer(devices=...)`, in rising order.

    Indices count the GPUs that `CUDA_VISIBLE_DEVICES` leaves, as torch does. Call it once, before the ranks start:
    under `strategy="ddp"` each rank runs the script again, and would see its siblings' memory.
    """
    check_whole("k", k, least=1)
    visible = torch.cuda.device_count()
    if visible < k:
        raise ConfigError(
            f"Asked for {k} GPUs, but {visible} are visible. Ask for fewer, or check CUDA_VISIBLE_DEVICES."
        )
    by_uuid = _memory_in_use()
    used = []
    for index in range(visible):
        # By UUID, since CUDA and nvidia-smi number the cards differently.
        uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        if uuid in by_uuid:
            used.append(by_uuid[uuid])
        else:
            free, total = torch.cuda.mem_get_info(index)
            used.append(total - free)
    return sorted(sorted(range(visible), key=used.__getitem__)[:k])


def _memory_in_use() -> dict[str, int]:
    """Bytes by UUID, where nvidia-smi tells. Asking CUDA itself takes a context's memory on every card."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = (line.partition(",") for line in table.splitlines())
    return {uuid.strip(): int(mebibytes) << 20 for uuid, _, mebibytes in rows if mebibytes.strip().isdigit()}
