"""Catching each layer's input together with the gradient that comes back through that layer alone."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.graph.layers import LayerCall, WeightSources, input_position, is_stock_layer, layer_name
from prunekit.graph.multihead import sees_into_attention
from prunekit.graph.recurrent import unrolled
from prunekit.utils.forwards import in_side_pass
from prunekit.utils.hooks import wrap_method
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import OpMode
from prunekit.utils.torch_compat import own_parameters

Receiver = Callable[[str, Tensor, Tensor], None]


class _Identity(torch.autograd.Function):
    """A tensor hook would also see other consumers' gradients, and a module's backward hook fails by in-place ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, receive: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.receive(ctx.saved_tensors[0].detach(), gradient.detach())
        return gradient if ctx.needs_input_grad[0] else None, None, None


def likely_layer_owners(model: nn.Module) -> list[str]:
    """The modules to tap before a trace has said which ones matter."""
    return [
        path
        for path, module in model.named_modules()
        if is_stock_layer(module) or any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        if not isinstance(module, torch.jit.ScriptModule)
    ]


@contextmanager
def gradient_taps(model: nn.Module, paths: Iterable[str], receive: Receiver) -> Iterator["GradientTaps"]:
    """In each backward, call `receive(layer name, input, gradient)` for the layers that these modules run."""
    taps = GradientTaps(model, receive)
    with ExitStack() as stack:
        for path in paths:
            module = model.get_submodule(path)
            if isinstance(module, nn.RNNBase | nn.RNNCellBase):
                stack.enter_context(unrolled(module))
            around = taps.around_stock if is_stock_layer(module) else taps.around_other
            stack.callback(wrap_method(module, "forward", functools.partial(around, path, module)))
        yield taps


class GradientTaps(OpMode):
    """A stock layer is tapped at its input. Other modules run under this mode, which finds their functional layers."""

    def __init__(self, model: nn.Module, receive: Receiver) -> None:
        super().__init__()
        self.model, self.receive = model, receive
        self._anchor = torch.zeros((), requires_grad=True)  # gives a frozen input a gradient
        self._is_answered = False
        self._running: list[tuple[str, nn.Module, Any]] = []  # each with its first argument

    @functools.cached_property
    def _sources(self) -> WeightSources:
        return WeightSources(self.model)

    def differentiate(self, loss: Tensor) -> None:
        """Report the gradients of `loss` in place of those of this step's backward. No weight gets a gradient."""
        torch.autograd.grad(loss, self._anchor, retain_graph=True, allow_unused=True)
        self._is_answered = True

    def _pass_on(self, name: str, x: Tensor, gradient: Tensor) -> None:
        if not (self._is_answered or in_side_pass()):
            self.receive(name, x, gradient)

    def next_step(self) -> None:
        self._is_answered = False

    def _tap(self, name: str, x: Tensor, weight_learns: bool) -> Tensor:
        if not (torch.is_grad_enabled() and x.is_floating_point()):
            return x
        if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        elif not weight_learns:
            x = x.clone()  # a frozen layer lets the model overwrite its input afterwards
        return _Identity.apply(x, self._anchor, functools.partial(self._pass_on, name))

    def around_stock(self, path: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = own_parameters(module).get("weight")
        learns = weight is not None and weight.requires_grad
        if args:
            args = (self._tap(path, args[0], learns), *args[1:])
        elif "input" in kwargs:
            kwargs["input"] = self._tap(path, kwargs["input"], learns)
        self._running.append((path, module, None))
        try:
            return forward(*args, **kwargs)
        finally:
            self._running.pop()

    def around_other(self, path: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if not self._running and torch.is_grad_enabled():
                stack.enter_context(self)
            self._running.append((path, module, args[0] if args else None))
            stack.callback(self._running.pop)
            return forward(*args, **kwargs)

    @sees_into_attention
    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        path, module, given = self._running[-1]
        if is_stock_layer(module):
            return function(*args, **kwargs)
        call = LayerCall.of(name, args, kwargs)
        if call and len(args) > (at := input_position(name)) and (key := self._sources.key(call.weight)):
            tap = functools.partial(self._tap, layer_name(path, module, key, call.kind))
            if _is_flattened(given, x := call.input):  # it is still scored sample by sample
                x = tap(x.view(given.shape), call.weight.requires_grad).view(x.shape)
            else:
                x = tap(x, call.weight.requires_grad)
            args = (*args[:at], x, *args[at + 1 :])
        output = function(*args, **kwargs)
        if isinstance(output, Tensor | tuple | list):
            self._sources.follow(tensors_in((args, kwargs)), tensors_in(output))
        return output


def _is_flattened(given: Any, rows: Tensor) -> bool:
    """Whether a module has made `rows` of the tokens that it was given."""
    has_tokens = isinstance(given, Tensor) and not given.is_nested and given.ndim > 2
    return has_tokens and rows.shape == (given.shape[:-1].numel(), given.shape[-1])
