"""Following channels through real forward passes, op by op."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from prunekit.graph.caches import KeysAndValues
from prunekit.graph.findings import Findings
from prunekit.graph.ledger import Axes
from prunekit.graph.multihead import written_out
from prunekit.graph.op import Op
from prunekit.graph.pass_state import PassState
from prunekit.graph.reasons import IS_EXCLUDED, FreezeReason, reaches_output
from prunekit.graph.recorder import Recorder
from prunekit.graph.recurrent import unrolled
from prunekit.graph.rules import apply_rule
from prunekit.utils.computed_weights import computed_weights
from prunekit.utils.forwards import around_every_forward
from prunekit.utils.nested import Address, addressed, tensors_in
from prunekit.utils.ops import SPLITS, OpMode, op_name
from prunekit.utils.torch_compat import (
    DisableTorchFunction,
    TorchDispatchMode,
    current_dispatch_mode,
    without_dispatch_mode,
)

# Ops that return no tensor and yet do more than read a size or a type.
_EFFECTS = {"setitem", "tolist", "numpy", "array", "dlpack", "untyped_storage", "equal", "allclose"}
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_", "resize_", "set_"}
_ALIASES = {"view", "alias", "detach"}


class Tracer(Findings):
    """Gathers what any number of passes show. Each may run on the model, or on a copy of it."""

    @contextmanager
    def watch(self, model: nn.Module, *, samples: int = 1, recorder: Recorder | None = None) -> Iterator["Watch"]:
        """Follow whatever `model` runs inside the block, on a batch of `samples`."""
        watch = Watch(self, model, samples, recorder)
        try:
            with (
                around_every_forward(model, watch.around_forward),
                unrolled(model),
                computed_weights(model),
                watch.hidden_ops,
                watch,
            ):
                yield watch
        finally:
            watch.statistics.freeze_pooled(self.ledger)
            self.normalised += watch.statistics.channels()

    def keep_boundaries(self, watch: "Watch") -> None:
        """Remember the channels at each module's input and output, unless an earlier pass showed them."""
        self.boundaries = {**watch.boundaries, **self.boundaries}


class Watch(PassState, OpMode):
    """Follows one pass: it sees each op and each module call, and hands the ops to their rules."""

    def __init__(self, tracer: Tracer, model: nn.Module, samples: int, recorder: Recorder | None) -> None:
        super().__init__(tracer, model, samples, recorder)
        self.hidden_ops, self.attended = _HiddenOps(self), KeysAndValues()
        self.cache = frozenset[Address]()  # where a program's result holds one
        self.boundaries: dict[tuple[str, bool], list[dict[Address, Axes]]] = defaultdict(list)

    def freeze(self, value: Any, reason: FreezeReason) -> None:
        """Freeze every channel of the tensors in `value`."""
        with self.pause():
            for tensor in tensors_in(value):
                self.statistics.note_output(tensor)
                for labels in self.axes(tensor):
                    if labels is not None:
                        self.tracer.ledger.freeze(labels, reason)

    def freeze_outputs(self, result: Any) -> None:
        """Freeze what the model has returned, but for its cache and the outputs that may change width."""
        for path, tensor in self.tracer.outputs.fixed(result, self.attended.cached_in(result)):
            self.freeze(tensor, reaches_output(path))

    def around_forward(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.paused:
            return forward(*args, **kwargs)
        is_recorded = self.recorder is not None and not self._stack.paths
        with self.pause():
            self._at_boundary(path, True, {**dict(enumerate(args)), **kwargs})
            if self.recorder and is_recorded:
                self.recorder.begin(path, args, kwargs, self.sources)
        cached_before = self.attended.cached_in((args, kwargs)) if is_recorded else {}
        self.tracer.called.add(path)
        output = self._stack.run(path, forward, *args, **kwargs)
        with self.pause():
            self._at_boundary(path, False, output)
            if self.recorder and is_recorded:
                # A call that has filled the cache which it was given, as in generation, would not repeat alike.
                if self.attended.cached_in((args, kwargs)) != cached_before and not self.recorder.last_learns:
                    self.recorder.forget_last()
                else:
                    self.recorder.end(output)
        return output

    def _at_boundary(self, path: str, is_input: bool, value: Any) -> None:
        self.boundaries[path, is_input].append({at: self.axes(tensor) for at, tensor in addressed(value)})
        if path in self.tracer.excluded:
            self.freeze(value, IS_EXCLUDED)

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Some ops choose other kernels under a dispatch mode, and a checkpointed block must recompute the same.
        with without_dispatch_mode() if current_dispatch_mode() is self.hidden_ops else nullcontext():
            return super().__torch_function__(function, types, args, kwargs)

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "backward":  # what follows in a manual step is the optimizer's work
            self.paused = True
            return function(*args, **kwargs)
        if self._stack.paths and (attention := written_out(function, args, kwargs, with_dropout=False)):
            return self._follow_aside(attention, function, args, kwargs)
        with self.pause():
            if getattr(function, "__name__", "") in _RESHAPES_IN_PLACE:
                Op(self, name, args, kwargs, [args[0]], []).freeze_all("is reshaped in place")
                self._labels.pop(args[0], None)
                return function(*args, **kwargs)
            output = function(*args, **kwargs)
            outputs = tensors_in(output) if isinstance(output, Tensor | list | tuple) else []
            inputs = tensors_in((args, kwargs)) if outputs or name in _EFFECTS else None
            if inputs is not None and not any(map(nn.parameter.is_lazy, inputs)):
                op = Op(self, name, args, kwargs, inputs, outputs)
                if self.recorder and not self._stack.paths:
                    self.recorder.add_op(function, args, kwargs, output, self.sources)
                apply_rule(op)
                self.note_use(op)
                self.attended.follow(name, args, inputs, outputs, self.modules[self.path])
                if name in SPLITS:
                    self._note_parts(op)
            return output

    def _follow_aside(self, equivalent: Callable[[], Any], function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Return `function`'s own result, which a checkpointed block will recompute, with its equivalent's labels."""
        with saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing), self:
            followed = equivalent()
        output = function(*args, **kwargs)
        for source, target in zip(tensors_in(followed), tensors_in(output), strict=True):
            self.label(target, self.axes(source))
            self.statistics.follow([source], [target], [], is_layer=False)
        return output

    def _note_parts(self, op: Op) -> None:
        for part in op.outputs:
            for labels, size, whole in zip(self.axes(part), part.shape, op.input.shape, strict=True):
                if labels is not None and size != whole:
                    self.tracer.add_part(self.path, "split", labels)

    def note_use(self, op: Op) -> None:
        keys = [self.sources.key(tensor) for tensor in op.inputs]
        if None in keys:
            self.tracer.used.update(key for key in keys if key)
        self.sources.follow(op.inputs, op.outputs)


class _HiddenOps(TorchDispatchMode):
    """Sees the ops that reach torch without passing Python: those of TorchScript and of compiled extensions."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with DisableTorchFunction():
            output = function(*args, **(kwargs or {}))
            if not self.watch.paused:
                name = op_name(function)
                op = Op(self.watch, name, args, kwargs or {}, tensors_in((args, kwargs)), tensors_in(output))
                if name in _ALIASES and op.input.shape == op.output.shape:
                    op.label(op.axes(op.input))  # an autograd.Function that hands on its input
                else:
                    op.freeze_all("enters TorchScript or compiled code, where it cannot be followed")
                self.watch.note_use(op)
        return output
