"""What an exporter assumed while it followed the model's code, which the file would go on assuming of every input.

torch.export records its assumptions about sizes as guards. Most are harmless, and some stand for a branch. So the file
is compared with the model at sizes that break each guard. The TorchScript tracer records none, so `CheckedReads`
writes them into the graph.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, SymExprPrinter

from prunekit.errors import ExportError
from prunekit.exporting.free_axes import FreeAxis, Sizes
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import OpMode
from prunekit.utils.user_code import PACKAGE

# In elements of the largest tensor of a pass: what a check may use, and what anybody might run.
_AFFORDABLE, _CONCEIVABLE = 2**25, 2**31
_LADDER = sorted({*range(1, 130), *(round(128 * 1.2**step) for step in range(60))})


@dataclass
class Boundaries:
    """Where a program's guards end.

    Attributes:
        probes: Sizes that break a guard, each with that guard in words.
        limits: For an axis whose guard ends at a size too large to try, the largest size known to keep it.
    """

    probes: list[tuple[Sizes, str]] = field(default_factory=list)
    limits: dict[FreeAxis, int] = field(default_factory=dict)


def boundaries(program: torch.export.ExportedProgram, traced: Sizes) -> Boundaries:
    """Look along each free axis, and along all together, from the sizes at which `program` was `traced`."""
    found = Boundaries()
    if not traced:
        return found
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs = [x for name in program.graph_signature.user_inputs if isinstance(x := values.get(str(name)), Tensor)]
    symbolic: dict[FreeAxis, Any] = {free: inputs[free.positions[0][0]].shape[free.positions[0][1]] for free in traced}
    symbols = {size.node.expr: free for free, size in symbolic.items()}
    environment = next(iter(symbolic.values())).node.shape_env
    counts = [_function(size, symbols) for size in set(_tensor_sizes(program)) if size.free_symbols <= symbols.keys()]

    def largest(sizes: Sizes) -> int:
        return max((count(sizes) for count in counts), default=0)

    affordable, seen = max(_AFFORDABLE, 2 * largest(traced)), set()
    # torch.export takes every size for 2 or more, and records no guard for that.
    for guard in dict.fromkeys([*(environment.replace(g.expr) for g in environment.guards), *(s > 1 for s in symbols)]):
        if not guard.free_symbols or not guard.free_symbols <= symbols.keys():
            continue
        holds, involved = _function(guard, symbols), [free for s, free in symbols.items() if s in guard.free_symbols]
        words = str(guard.xreplace({symbol: sympy.Symbol(free.name) for symbol, free in symbols.items()}))
        for ray in _rays(traced, involved, guard):
            breaking = [sizes for sizes in ray if not holds(sizes)]
            if breaking and largest(breaking[0]) > affordable:
                if largest(breaking[0]) <= _CONCEIVABLE:
                    _add_limit(found, involved, [traced, *ray][ray.index(breaking[0])], words)
                continue
            for sizes in _near_and_far(breaking, involved):
                if (key := tuple(sizes.values())) not in seen and largest(sizes) <= affordable:
                    seen.add(key)
                    found.probes.append((sizes, words))
    return found


def _function(expression: Any, symbols: Mapping[Any, FreeAxis]) -> Callable[[Sizes], Any]:
    """`expression` as Python code, which is a hundred times quicker than sympy's substitution."""
    code = compile(SymExprPrinter().doprint(expression), "<guard>", "eval")
    names = {str(symbol): free for symbol, free in symbols.items()}

    def evaluate(sizes: Sizes) -> Any:
        try:
            return eval(code, SYMPY_INTERP, {name: sizes[free] for name, free in names.items()})
        except ZeroDivisionError:  # a feature map has vanished
            return False

    return evaluate


def _tensor_sizes(program: torch.export.ExportedProgram) -> Iterator[Any]:
    """The number of elements of each tensor of a pass, counting the scores inside attention."""
    for node in program.graph.nodes:
        shapes: list[Sequence[Any]] = [tensor.shape for tensor in tensors_in(node.meta.get("val"))]
        if "scaled_dot_product" in str(node.target):
            queries, keys = (argument.meta["val"].shape for argument in node.args[:2])
            shapes.append((*queries[:-1], keys[-2]))
        for shape in shapes:
            yield sympy.Mul(*(size.node.expr if isinstance(size, torch.SymInt) else size for size in shape))


def _rays(traced: Sizes, involved: Sequence[FreeAxis], guard: Any) -> Iterator[list[Sizes]]:
    """Rows of sizes that lead away from the traced ones, up and down: along each axis, and along all at once."""
    constants = {abs(int(number)) + offset for number in guard.atoms(sympy.Integer) for offset in (-1, 0, 1)}
    for moved in dict.fromkeys([*((free,) for free in involved), tuple(involved)]):
        start, stride = max(traced[free] for free in moved), math.lcm(*(free.stride for free in moved))
        values = {*_LADDER, *constants, *traced.values(), *range(start - 130, start + 130)}
        values |= {-(-value // stride) * stride for value in values}
        for side in (
            sorted(v for v in values if v > start),
            sorted((v for v in values if 0 < v <= start), reverse=True),
        ):
            yield [{**traced, **dict.fromkeys(moved, value)} for value in side]


def _near_and_far(breaking: Sequence[Sizes], involved: Sequence[FreeAxis]) -> list[Sizes]:
    """The first sizes beyond a guard, and some further on, where a gradual change has had room to show."""
    on_stride = [sizes for sizes in breaking if all(sizes[free] % free.stride == 0 for free in involved)]
    if not (candidates := on_stride or breaking):
        return []
    near = candidates[0]
    within_reach = [sizes for sizes in candidates if all(0.6 <= sizes[free] / near[free] <= 1.5 for free in involved)]
    return [breaking[0], near, within_reach[-1]]


def _add_limit(found: Boundaries, involved: Sequence[FreeAxis], last_that_holds: Sizes, words: str) -> None:
    if len(involved) > 1:
        raise ExportError(f"The graph holds only where {words}, which ends at sizes too large to check.")
    (free,) = involved
    found.limits[free] = min(last_that_holds[free], found.limits.get(free, last_that_holds[free]))


class CheckedReads(OpMode):
    """While the tracer runs, turns each tensor or size that Python reads into a condition that the graph checks.

    Attributes:
        lines: The lines of code that read a value, as "model.py:41".
    """

    _READS = frozenset({"bool", "is_nonzero", "int", "index", "float", "item", "tolist", "numpy", "array", "len"})
    _COMPARISONS = frozenset({"equal", "allclose", "contains"})

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[str] = set()
        self._conditions: list[Tensor] = []

    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name in self._READS | self._COMPARISONS and not isinstance(result, Tensor) and (line := _reading_line()):
            if name == "len":
                self._conditions.append(args[0].shape[0] == result)
                return result
            self.lines.add(line)
            if name in ("bool", "is_nonzero"):
                is_true = args[0].bool().all()
                self._conditions.append(is_true if result else ~is_true)
            else:
                self._conditions += [(x == torch.tensor(x.tolist(), dtype=x.dtype)).all() for x in tensors_in(args)]
        return result

    def checked(self, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """`outputs`, which now depend on an index that is out of range unless every condition holds."""
        conditions, self._conditions = self._conditions, []
        if not conditions:
            return tuple(outputs)
        zero = torch.zeros(1).index_select(0, (~torch.stack(conditions)).long().sum().reshape(1))[0]
        return tuple(x ^ zero.bool() if x.dtype == torch.bool else x + zero.to(x.dtype) for x in outputs)


def _reading_line() -> str:
    """The line that reads a tensor now; empty in torch, and in torchvision's detection code, which suit the tracer."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        is_dispatch = file.startswith(PACKAGE) and frame.f_code.co_name in _DISPATCHERS
        if not is_dispatch and not file.endswith(("overrides.py", "tensor.py")):
            parts = set(PurePath(file).parts)
            is_vetted = "torch" in parts or ("torchvision" in parts and not parts.isdisjoint(("detection", "ops")))
            return "" if is_vetted else f"{PurePath(file).name}:{line}"
    return ""


_DISPATCHERS = (_reading_line.__name__, CheckedReads.run_op.__name__, "__torch_function__")
