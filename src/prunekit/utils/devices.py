"""What differs between the CPU, CUDA, Apple's MPS and other accelerators."""

import torch

from prunekit.utils.torch_compat import is_lost_to_fork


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
