"""Counting multiply-adds, parameters and activations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunekit.cost.formulas import LINEAR, MACS
from prunekit.errors import TraceError
from prunekit.graph.recurrent import unrolled
from prunekit.graph.samples import per_sample
from prunekit.program import Program, does_not_run
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.forwards import CallStack, around_every_forward
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import set_mode, working_copy
from prunekit.utils.names import without_compile_wrapper
from prunekit.utils.ops import OpMode, op_name
from prunekit.utils.torch_compat import TorchDispatchMode


@dataclass(frozen=True)
class Cost:
    """The cost of one sample in eval mode.

    Attributes:
        macs: Multiply-adds of convolutions and matrix products, attention's and recurrent layers' included.
        params: Elements of the parameters, each counted once.
        activations: Output elements of the convolutions and linear layers, a recurrent layer's gates included.
        layers: The same for each module that has a cost of its own, by path.
    """

    macs: int
    params: int
    activations: int
    layers: dict[str, "Cost"] = field(default_factory=dict, repr=False)

    @property
    def flops(self) -> int:
        return 2 * self.macs


def count(model: nn.Module, example_input: Any) -> Cost:
    """The cost of `model` on the first sample of `example_input`. The model and the RNGs are left as they were.

    >>> count(nn.Linear(10, 10), torch.zeros(4, 10)).flops
    200
    """
    return measure(working_copy(model), [Program.of(example_input)])[0]


def measure(copy: nn.Module, programs: Sequence[Program]) -> tuple[Cost, Program, bool]:
    """Count the first of `programs` that runs on a working copy; also returns it, for one sample, and its mode."""
    failures = []
    for training in (False, True):
        for whole in programs:
            set_mode(copy, training=training)
            with isolated():
                for program in per_sample(whole, copy):
                    try:
                        return _count_run(copy, program), program, training
                    except Exception as error:
                        raise_machine_failure(error)
                        failure = error
            failures.append(failure)
    raise TraceError(does_not_run(programs[0].input_shapes(), failures[0])) from failures[0]


def _count_run(model: nn.Module, program: Program) -> Cost:
    counter = _Counter()
    with around_every_forward(model, counter.stack.run), unrolled(model), counter, _PythonOps(counter):
        program.run(model)
    params: Counter[str] = Counter()
    for key, parameter in model.named_parameters():
        params[key.rpartition(".")[0]] += parameter.numel()
    samples = program.samples
    layers = {
        without_compile_wrapper(path): Cost(
            counter.macs[path] // samples, params[path], counter.activations[path] // samples
        )
        for path, _ in model.named_modules()
        if counter.macs[path] or params[path]
    }
    return Cost(counter.macs.total() // samples, params.total(), counter.activations.total() // samples, layers)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs: Counter[str] = Counter()
        self.activations: Counter[str] = Counter()
        self.python_op = ""
        self.stack = CallStack()

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = op_name(function).lstrip("_"), kwargs or {}
        if name not in MACS:
            # A device may have a kernel of its own for an op that is made of others elsewhere. Count those others.
            with self:
                output = function.decompose(*args, **kwargs)
            return function(*args, **kwargs) if output is NotImplemented else output
        output = function(*args, **kwargs)
        self.macs[self.stack.innermost] += MACS[name](args, output)
        is_linear = self.python_op == "linear" or name in ("mm", "addmm", *LINEAR)
        if isinstance(output, Tensor) and (is_linear or "conv" in name):
            self.activations[self.stack.innermost] += output.numel()
        return output


class _PythonOps(OpMode):
    """Tells the counter which function an op is part of. Its presence also turns off attention's fused fast path."""

    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self.counter = counter

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.counter.python_op = name
        try:
            return function(*args, **kwargs)
        finally:
            self.counter.python_op = ""
