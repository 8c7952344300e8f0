"""Running the user's code an extra time, without what it does outside its own objects.

A copy of a module keeps its attributes apart. This covers the rest: files, the terminal, loggers, and the global,
closure and class variables that its methods name.
"""

import contextlib
import copy
import functools
import inspect
import io
import logging
import os
import random
import shutil
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from prunekit.utils.model_copies import SharedByCopies

_CONTAINERS = (list, dict, set, deque)
_VALUES = (str, bytes, int, float, type(None), os.PathLike)
_SINK_METHODS = ("write", "writerow", "flush", "commit", "put", "log", "log_metrics")
_FRAMEWORKS = {"builtins", "lightning", "lightning_fabric", "prunekit", "pytorch_lightning", "torch", "torchmetrics"}

# By module. The third-party ones write from native code, or to a server, and so never call `open`.
_OPENERS = {"builtins": "open", "io": "open", "pathlib": "Path.open"}
_CHANGERS = {
    "os": "link mkdir remove rename replace rmdir symlink system truncate unlink",
    "pathlib": "Path.mkdir Path.rename Path.replace Path.rmdir Path.touch Path.unlink",
    "shutil": "copy copy2 copyfile copytree move rmtree",
    "torch": "save",
    "cv2": "imwrite VideoWriter",
    "h5py": "File",
    "mlflow": "log_artifact log_metric log_metrics",
    "safetensors.torch": "save_file",
    "wandb": "log",
}
# What these write is their own business: caches of kernels and downloads, and the pipes of loader workers.
_EXEMPT = (
    *("importlib", "multiprocessing", "tempfile", "huggingface_hub", "cupy", "numba", "triton"),
    *("torch._", "torch.hub", "torch.utils.cpp_extension", "torch.utils.data"),
)


class Inert(SharedByCopies):
    """Stands for a file, a logger or an optimizer. It reads like `real`, and calling it does nothing.

    Args:
        copies: What to give in place of the objects that `real` holds, by their ids.
    """

    def __init__(self, real: Any = None, copies: Mapping[int, Any] = {}, name: str = "") -> None:
        self._real, self._copies, self._name = real, copies, name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Inert if self._real is None else type(self._real)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self if self._real is None else self._readable(getattr(self._real, name), name)

    def _readable(self, value: Any, name: str = "") -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, _VALUES):
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._readable, value))
        if isinstance(value, dict):
            return {key: self._readable(item) for key, item in value.items()}
        return value.detach().clone() if isinstance(value, torch.Tensor) else Inert(value, self._copies, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name.startswith(("get_", "is_")):
            return self._readable(self._real(*args, **kwargs))
        if self._name == "step" and callable(closure := kwargs.get("closure", args[0] if args else None)):
            return closure()
        return Inert()

    def __getitem__(self, key: Any) -> "Inert":
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> "Inert":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> "Inert":
        return self


def is_sink(value: Any) -> bool:
    """Whether this is something to write to: an open file, a CSV writer, a queue, an experiment's logger."""
    if isinstance(value, io.IOBase):
        return not value.closed and value.writable()
    if isinstance(value, type | ModuleType | torch.Tensor | torch.nn.Module | np.ndarray):
        return False
    return any(hasattr(type(value), name) for name in _SINK_METHODS)


class Sandbox:
    """Hides the effects of these objects' methods. What they do to their variables lasts from one entry to the next."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._variables = _variables_of(owners)
        copies: dict[int, Any] = {}
        self._stand_ins = [_stand_in(variable.get(), copies) for variable in self._variables]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            guarded = stack.enter_context(_guarded_files())
            for index, variable in enumerate(self._variables):
                stack.callback(self._put_back, index, variable.get())
                stand_in = self._stand_ins[index]
                variable.set(guarded.get(id(stand_in), stand_in))  # as after `from torch import save`
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            yield

    def _put_back(self, index: int, real: Any) -> None:
        variable = self._variables[index]
        if not callable(real):
            self._stand_ins[index] = variable.get()
        variable.set(real)


class _Variable:
    """An entry of a module's globals, or an attribute of a class or of a closure's cell."""

    def __init__(self, holder: Any, name: str) -> None:
        is_global = isinstance(holder, dict)
        self.get: Callable[[], Any] = functools.partial(dict.get if is_global else getattr, holder, name)
        self.set: Callable[[Any], None] = functools.partial(dict.__setitem__ if is_global else setattr, holder, name)


def _package(module_name: str | None) -> str:
    return (module_name or "__main__").partition(".")[0]


def _is_users(package: str) -> bool:
    return package == "__main__" or not (package in _FRAMEWORKS or package in sys.stdlib_module_names)


def _variables_of(owners: Iterable[object]) -> list[_Variable]:
    """The class variables of `owners`, and the global and closure variables of their methods and helper functions."""
    found: dict[tuple[int, str], _Variable] = {}
    waiting: list[Any] = []

    def add(holder: Any, name: str, package: str) -> None:
        with contextlib.suppress(ValueError):  # a cell that is still empty
            variable = _Variable(holder, name)
            if (id(holder), name) not in found and not isinstance(value := variable.get(), ModuleType):
                found[id(holder), name] = variable
                if type(value) is FunctionType and _package(value.__module__) == package:
                    waiting.append(value)

    for owner in owners:
        waiting += vars(owner).values()
        for kind in type(owner).__mro__:
            if _is_users(package := _package(kind.__module__)):
                waiting += vars(kind).values()
                for name, value in vars(kind).items():
                    if not name.startswith("__") and (isinstance(value, _VALUES + _CONTAINERS) or is_sink(value)):
                        add(kind, name, package)
    seen = set()
    while waiting:
        function = waiting.pop()
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        waiting.append(getattr(function, "__wrapped__", None))
        if _is_users(package := _package(function.__globals__.get("__name__"))):
            for name in _names_in(function.__code__) & function.__globals__.keys():
                add(function.__globals__, name, package)
            for cell in function.__closure__ or ():
                add(cell, "cell_contents", package)
    return list(found.values())


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _stand_in(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        copies[id(value)] = copy.deepcopy(value)
    elif isinstance(value, _CONTAINERS):
        clone = copies[id(value)] = copy.copy(value)
        if isinstance(clone, dict):
            clone.update({key: _stand_in(item, copies) for key, item in clone.items() if isinstance(item, _CONTAINERS)})
    elif is_sink(value):
        copies[id(value)] = Inert(value)
    return copies.get(id(value), value)


@contextlib.contextmanager
def _guarded_files() -> Iterator[dict[int, Any]]:
    """Send this thread's writes to a scratch folder, where it can read them back. Yields each guard by the real id."""
    thread, depth = (os.getpid(), threading.get_ident()), len(_running_modules())
    folder = functools.cache(lambda: tempfile.mkdtemp(prefix="prunekit-"))
    moved: dict[str, Path] = {}

    def is_guarded() -> bool:
        is_here = (os.getpid(), threading.get_ident()) == thread
        return is_here and not any(name.startswith(_EXEMPT) for name in _running_modules()[depth:])

    def open_elsewhere(real: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and is_guarded():
            name = os.path.abspath(os.fsdecode(file))
            if name not in moved and set(mode) & set("wax+"):
                moved[name] = Path(folder(), str(len(moved)))
            file = moved.get(name, file)
        return real(file, mode, *args, **kwargs)

    def skip(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return Inert() if is_guarded() else real(*args, **kwargs)

    guards: dict[int, Any] = {}
    try:
        with contextlib.ExitStack() as stack:
            for table, guard in ((_OPENERS, open_elsewhere), (_CHANGERS, skip)):
                for module in table.keys() & sys.modules.keys():
                    for path in table[module].split():
                        *outer, name = path.split(".")
                        owner = functools.reduce(getattr, outer, sys.modules[module])
                        if real := getattr(owner, name, None):
                            guards[id(real)] = _around(guard, real)
                            stack.enter_context(mock.patch.object(owner, name, guards[id(real)]))
            yield guards
    finally:
        if moved:
            shutil.rmtree(folder(), ignore_errors=True)


def _around(guard: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: guard(real, *args, **kwargs)  # a function, so that it binds as a method does


def _running_modules() -> list[str]:
    """The module of each frame on the stack, outermost first."""
    names, frame = [], inspect.currentframe()
    while frame:
        names.append(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    return names[::-1]
