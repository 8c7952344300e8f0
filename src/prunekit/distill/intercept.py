"""Finding a module by its path, and seeing its calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from prunekit.distill.values import Arguments
from prunekit.errors import ConfigError, nearest
from prunekit.utils.hooks import Hook, wrap_method
from prunekit.utils.names import without_compile_wrapper
from prunekit.utils.torch_compat import is_compiled, own_children


def modules_by_path(network: nn.Module) -> dict[str, nn.Module]:
    """Paths leave out the level that `torch.compile` adds, and lead to its wrapper."""
    found: dict[str, nn.Module] = {}
    for path, module in network.named_modules(remove_duplicate=False):
        found.setdefault(without_compile_wrapper(path), module)
    return found


def hookable_modules(network: nn.Module) -> dict[str, nn.Module]:
    """Each module once, under its first path, but for those inside TorchScript, where no hook runs."""
    found: dict[int, tuple[str, nn.Module]] = {}  # by id, since a torchmetric's hash changes with its state
    for path, module in modules_by_path(network).items():
        if not (isinstance(module, torch.jit.ScriptModule) and ("." in path or not hasattr(module, "forward"))):
            found.setdefault(id(module), (path, module))
    return dict(found.values())


def find_module(network: nn.Module, path: str, role: str) -> nn.Module:
    modules = modules_by_path(network)
    module = modules.get(without_compile_wrapper(path))
    if module is None:
        raise ConfigError(
            f"The {role} has no module {path!r}. Paths start at the {type(network).__name__} itself; "
            f"the nearest are {nearest(path, modules)}."
        )
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
        raise ConfigError(f"The {role}'s {path!r} is a {type(module).__name__}, which is never called. Tap an item.")
    if path and isinstance(modules[without_compile_wrapper(path).rpartition(".")[0]], torch.jit.ScriptModule):
        raise ConfigError(f"The {role}'s {path!r} is inside TorchScript, where no hook runs. Tap the scripted module.")
    return module


def intercept(
    network: nn.Module,
    module: nn.Module,
    before: Callable[[Arguments], Arguments | None],
    after: Callable[[Any], Any],
    *,
    order: int = 0,
) -> ExitStack:
    """Call `before` and `after` around `module` until the result is closed. Either may return a replacement.

    Later interceptions, which must have a higher `order`, go around earlier ones.
    """
    undo = ExitStack()
    before, after = torch.compiler.disable(before), torch.compiler.disable(after)

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (arguments := before(Arguments.of(args, kwargs))) is not None:
            args, kwargs = arguments.split()
        output = forward(*args, **kwargs)
        new = after(output)
        return output if new is None else new

    # TorchScript takes no hooks, and under DDP a LightningModule's own hooks surround the whole training step.
    if module is network or isinstance(module, torch.jit.ScriptModule):
        undo.callback(wrap_method(module, "forward", around, order=order))
        return undo

    hooked = [False]

    @torch.compiler.disable
    def pre_hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooked[0] = True
        arguments = before(Arguments.of(args, kwargs))
        return None if arguments is None else arguments.split()

    def around_if_unhooked(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        seen, hooked[0] = hooked[0], False
        return forward(*args, **kwargs) if seen else around(forward, *args, **kwargs)

    # First in line, so as to see the caller's tensors and not a pruner's stand-ins for them.
    undo.enter_context(module.register_forward_pre_hook(Hook(pre_hook), with_kwargs=True, prepend=True))
    undo.enter_context(module.register_forward_hook(Hook(lambda _module, _args, output: after(output))))
    if module in network.children() and own_children(module) and not is_compiled(network):
        # `self.net.forward(x)` passes the hooks by.
        undo.callback(wrap_method(module, "forward", around_if_unhooked, order=order))
    return undo
