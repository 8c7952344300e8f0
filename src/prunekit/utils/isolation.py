"""Contexts for extra runs of a model, which leave generators, buffers, the compiler and the precision as they were."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from prunekit.utils.devices import accelerator_in_use
from prunekit.utils.torch_compat import is_compiler_loaded


class RandomState:
    """The state of Python's, NumPy's and every device's generators, as it is now."""

    def __init__(self) -> None:
        kind = accelerator_in_use()
        backend: Any = kind and torch.get_device_module(kind)
        self.backend = backend
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        # A generator's state lies on the host, so reading it claims no memory on the cards of other processes.
        devices = range(self.backend.device_count()) if self.backend else ()
        self._devices = [self.backend.get_rng_state(index) for index in devices]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for index, state in enumerate(self._devices):
            self.backend.set_rng_state(state, index)

    def is_current(self) -> bool:
        """Whether nothing has been drawn since."""
        now = RandomState()
        tensors = map(torch.equal, [self._cpu, *self._devices], [now._cpu, *now._devices])
        return self._python == now._python and all(map(np.array_equal, self._numpy, now._numpy)) and all(tensors)


@contextmanager
def forked_rng(seed: int | None = None) -> Iterator[None]:
    """Put Python's, NumPy's and every device's generators back afterwards; inside, start them from `seed` if given."""
    state = RandomState()
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if backend := state.backend:
                (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(seed)
        yield
    finally:
        state.restore()


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """For runs of a working copy: seeded, eager, and without autocast, gradients or warnings."""
    with ExitStack() as stack:
        for context in (forked_rng(seed), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        for kind in filter(None, ("cpu", accelerator_in_use())):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(eager())
        yield


@contextmanager
def exact_float32() -> Iterator[None]:
    """Compute float32 ops in float32. cuDNN defaults to TF32, and a user may allow TF32 or bfloat16 elsewhere."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    settings = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    before = [setting.fp32_precision for setting in settings]

    def set_each(precisions: list[str]) -> None:
        for setting, precision in zip(settings, precisions, strict=True):
            if setting.fp32_precision != precision:  # an equal one may be inherited, and should stay so
                setting.fp32_precision = precision

    with ExitStack() as stack:
        stack.callback(set_each, before)
        # torch has older flags for the same, which raise when they are read if they disagree with the new ones.
        with suppress(RuntimeError):
            if (matmul := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, matmul)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        set_each(["none" if setting.fp32_precision == "none" else "ieee" for setting in settings])
        yield


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled code as plain Python, where its ops can be seen."""
    if not is_compiler_loaded():
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


def buffer_snapshot(model: nn.Module) -> Callable[[], None]:
    """Copy the model's buffers, and return the function that puts those values back."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]

    def restore() -> None:
        with torch.inference_mode():  # which also allows for copies that were made during validation
            for buffer, before in saved:
                buffer.resize_as_(before).copy_(before)

    return restore
