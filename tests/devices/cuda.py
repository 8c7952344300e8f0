"""All that the GPU tests ask of CUDA itself."""

import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

import prunekit

DEVICE = torch.device("cuda", 0)


def trainer_options():
    return {"accelerator": "cuda", "devices": 1}


@contextmanager
def host_syncs():
    """Lists the lines of prunekit that wait for the device inside the block."""
    lines, ours, torchs = [], *(Path(package.__file__).parent for package in (prunekit, torch))

    def note(message, *_):
        stack = [frame for frame in traceback.extract_stack()[:-1] if Path(frame.filename).name != "warnings.py"]
        caller = [frame for frame in stack if torchs not in Path(frame.filename).parents][-1]
        if "synchronizing" in str(message) and ours in Path(caller.filename).parents:
            lines.append(f"{caller.filename}:{caller.lineno}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode("default")
