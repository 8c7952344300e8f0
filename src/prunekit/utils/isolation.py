"""Contexts for extra runs of a model, which leave the random number generators and the compiler as they were."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Put torch's, NumPy's and Python's generators back afterwards; inside, start them from `seed` if given."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=devices, device_type="cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                if devices:
                    torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """For runs of a working copy: seeded, eager, in full precision, and without gradients or warnings."""
    with ExitStack() as stack:
        for context in (forked_rng(seed), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(eager())
        yield


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled code as plain Python, where its ops can be seen."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import takes a second
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield
