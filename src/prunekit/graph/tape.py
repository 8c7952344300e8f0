"""One forward pass written down op by op: which op made each tensor, and which ops read it.

A tape holds no activations. The model's structure is read from it, and calibration runs parts of it again.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from prunekit.graph.caches import KeysAndValues
from prunekit.graph.layers import LayerCall, WeightSources, layer_name
from prunekit.graph.multihead import sees_into_attention
from prunekit.graph.recurrent import unrolled
from prunekit.program import Program
from prunekit.utils.computed_weights import computed_weights
from prunekit.utils.forwards import CallStack, StopForward, around_every_forward
from prunekit.utils.nested import Address, addressed
from prunekit.utils.ops import DRAWS, READS_NO_VALUES, OpMode
from prunekit.utils.torch_compat import version_of

_GIVES_VALUES = frozenset(
    {"bool", "item", "int", "float", "index", "tolist", "equal", "allclose", "contains", "is_nonzero"}
)
_SIZED_BY_VALUES = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"})
_GIVES_MEMORY = frozenset({"numpy", "array", "dlpack", "data_ptr"})
_READS_ONLY_TYPE = frozenset({"zeros_like", "ones_like", "empty_like", "full_like"})


class Source(NamedTuple):
    """The input of the pass whose positions a tensor has. Where two streams meet, those of the later one go on.

    Attributes:
        rank: 1 for the first input that a layer or an embedding has read, and so on. 0 until one has, as for a mask.
        position: The input's, among the program's tensors. The defaults stand for no input at all.
    """

    rank: int = -1
    position: int = -1

    @property
    def is_raw(self) -> bool:
        return self.rank == 0


_NO_SOURCE = Source()


@dataclass(eq=False)
class Value:
    """A tensor of the pass. An op that works in place makes a new value.

    Attributes:
        node: The op that made it. None for an input, for the model's own tensors, and for what hidden code made.
        key: Its state_dict key, if it is one of the model's own tensors.
        constant: The tensor itself, if a module holds it in some other way.
        is_static: Whether it does not depend on the inputs.
        memory: Equal for values that share their memory.
        is_cached: Whether it is returned only as a part of a decoder's cache.
        readers: The ops that read what it holds, and not just its size or type.
    """

    shape: torch.Size
    dtype: torch.dtype
    memory: int
    node: "Node | None" = field(default=None, repr=False)
    key: str | None = None
    constant: Tensor | None = field(default=None, repr=False)
    is_static: bool = False
    is_returned: bool = False
    source: Source = _NO_SOURCE
    is_cached: bool = False
    readers: list["Node"] = field(default_factory=list, repr=False)

    def makers(self) -> list["Node"]:
        """All the ops that it is computed by, in order."""
        found: set[Node] = set()
        waiting = [self]
        while waiting:
            if (node := waiting.pop().node) and node not in found:
                found.add(node)
                waiting += node.inputs
        return sorted(found, key=lambda node: node.index)

    def own_keys(self) -> list[str]:
        """The keys of the model's own tensors that it is computed from."""
        values = [self, *(value for node in self.makers() for value in node.operands)]
        return list(dict.fromkeys(value.key for value in values if value.key))

    def held(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The tensor of a static value that no op has made."""
        return weights[self.key or ""] if self.constant is None else self.constant

    def computed(self, weights: Mapping[str, Tensor]) -> Tensor:
        """The tensor of a static value, from the model's own tensors."""
        made: dict[Value, Tensor] = {}
        for node in self.makers():
            inputs = {value: made[value] if value.node else value.held(weights) for value in node.inputs}
            made.update(zip(node.outputs, node.run(inputs), strict=True))
        return made[self] if self.node else self.held(weights)


@dataclass(eq=False)
class Node:
    """One call of a torch function.

    Attributes:
        arguments: Its `(args, kwargs)`, with a `Value` in place of each tensor.
        paths: The modules that were running, outermost first.
        layer, number: If it is a layer: its name, and which of the layer's calls this is.
        follows: The ops that it depends on unseen: by writes to its inputs' memory, or through hidden code.
        writes: The memory that it overwrites.
        answer: What it handed to Python, in a list, if that may have decided the rest of the pass.
    """

    index: int
    op: str
    function: Callable[..., Any] = field(repr=False)
    arguments: Any = field(repr=False)
    inputs: list[Value] = field(repr=False)
    paths: tuple[str, ...]
    layer: str | None = None
    number: int = 0
    outputs: list[Value] = field(default_factory=list, repr=False)
    follows: list["Node"] = field(default_factory=list, repr=False)
    writes: frozenset[int] = frozenset()
    answer: list[Any] | None = None
    source: Source = _NO_SOURCE

    @property
    def operands(self) -> list[Value]:
        """The inputs whose contents matter."""
        if self.op in _READS_ONLY_TYPE or self.op.startswith("new_"):
            return []
        return self.inputs[:1] if self.op in ("to", "type_as", "view_as", "expand_as", "reshape_as") else self.inputs

    @property
    def may_steer(self) -> bool:
        """Whether Python may have gone by its values: by its answer, or by a size that depends on them."""
        picks_by_mask = self.op == "getitem" and any(value.dtype == torch.bool for value in self.inputs[1:])
        finds = self.op in _SIZED_BY_VALUES or (self.op == "where" and len(self.arguments[0]) == 1)
        return bool(self.answer) or picks_by_mask or finds

    @property
    def earlier(self) -> list["Node"]:
        """The ops whose results it reads."""
        return [value.node for value in self.operands if value.node] + self.follows

    def filled(self, tensors: Mapping[Value, Tensor]) -> tuple[Sequence[Any], dict[str, Any]]:
        return _replaced(self.arguments, Value, tensors.__getitem__)

    def call(self, tensors: Mapping[Value, Tensor]) -> Any:
        args, kwargs = self.filled(tensors)
        return self.function(*args, **kwargs)

    def run(self, tensors: Mapping[Value, Tensor]) -> list[Tensor]:
        return _flat(self.call(tensors), Tensor)


@dataclass(eq=False)
class Tape:
    """The ops of one pass, in order.

    Attributes:
        inputs: The program's tensors, in the order of `Program.tensors`.
        returned: The tensors of the program's result, unless the pass was stopped early.
        calls: Each layer's, in the order of the first ones.
        repeatable: How many ops, from the start, can be run again without the model.
    """

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    returned: dict[Address, Value] = field(default_factory=dict)
    calls: dict[str, list[Node]] = field(default_factory=dict)
    repeatable: int = 0


class Visitor:
    """Is shown some tensors of a pass: behind a layer's call, and ahead of any other op, which may overwrite them."""

    wants_result = False

    def wants(self, node: Node) -> Sequence[Value]:
        """Among the op's inputs, and a layer's output. With none, the op is not visited."""
        return ()

    def visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> Tensor | None:
        """While a pass is being recorded, a tensor that this returns replaces a layer's output."""

    def see_result(self, tensors: Mapping[Address, Tensor]) -> None:
        """At the end of the pass, if it `wants_result`."""

    def is_done(self) -> bool:
        """Whether it has seen all that it wants of this pass."""
        return False


def record(
    model: nn.Module, program: Program, visitor: Visitor | None = None, until: Callable[[Tape], bool] | None = None
) -> Tape:
    """Run `program` on a copy of a model, to its end or `until` enough of it is on the tape."""
    recording, result = _Recording(model, program, visitor or Visitor(), until), None
    with (
        computed_weights(model),
        around_every_forward(model, recording.stack.run),
        unrolled(model),
        recording,
        contextlib.suppress(StopForward),
    ):
        result = program.run(model)
    cache = recording.attended.cached_in(result)
    for address, tensor in addressed(result):
        if value := recording.values.get(tensor):
            value.is_cached = address in cache
            value.is_returned, recording.tape.returned[address] = True, value
    if visitor and visitor.wants_result:
        visitor.see_result(dict(addressed(result)))
    return recording.tape


class _Recording(OpMode):
    def __init__(
        self, model: nn.Module, program: Program, visitor: Visitor, until: Callable[[Tape], bool] | None
    ) -> None:
        super().__init__()
        self.until, self.attended = until, KeysAndValues()
        self.visitor, self.stack, self.values = visitor, CallStack(), WeakIdKeyDictionary()
        self._modules, self._sources = dict(model.named_modules()), WeightSources(model)
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._made = 0
        self._last_writer: dict[int, Node] = {}
        self._static_in: dict[int, list[Value]] = defaultdict(list)  # by memory
        self._is_repeatable = True
        self.tape = Tape([self.values.get(tensor) or self._new(tensor) for tensor in program.tensors()])
        self._ranks: dict[int, int] = {}  # by an input's position
        for position, value in enumerate(self.tape.inputs):
            value.source = Source(0, position)

    @functools.cached_property
    def _held(self) -> set[int]:
        """The tensors that modules keep outside their state_dict, such as cached anchors."""
        return {id(tensor) for module in self._modules.values() for tensor in _flat(vars(module), Tensor)}

    def _new(self, tensor: Tensor, **facts: Any) -> Value:
        self._made += 1
        memory = self._made
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
            memory = self._memories.setdefault(tensor.untyped_storage(), memory)
        shape = torch.Size() if tensor.is_nested else tensor.shape
        value = self.values[tensor] = Value(shape, tensor.dtype, memory, **facts)
        if value.is_static:
            self._static_in[memory].append(value)
        return value

    def _is_own(self, tensor: Tensor) -> bool:
        return self._sources.own.get(self._sources.key(tensor) or "") is tensor

    def _value(self, tensor: Tensor, follows: list[Node]) -> Value:
        if value := self.values.get(tensor):
            return value
        if self._is_own(tensor):
            return self._new(tensor, key=self._sources.key(tensor), is_static=True)
        if id(tensor) in self._held:
            return self._new(tensor, constant=tensor, is_static=True)
        # Noise, or the result of code that no mode sees. The op before it is the best guess at what that read.
        self._is_repeatable = False
        follows += self.tape.nodes[-1:]
        return self._new(tensor)

    @sees_into_attention
    def run_op(self, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in READS_NO_VALUES:
            return function(*args, **kwargs)
        if name in DRAWS:
            output = function(*args, **kwargs)
            for tensor in _flat(output, Tensor):
                self.values.pop(tensor, None)
            return output
        tensors, follows = _flat((args, kwargs), Tensor), list[Node]()
        arguments = _replaced((tuple(args), kwargs), Tensor, lambda tensor: self._value(tensor, follows))
        inputs = _flat(arguments, Value)
        follows += [
            writer for value in inputs if (writer := self._last_writer.get(value.memory)) and writer is not value.node
        ]
        node = Node(len(self.tape.nodes), name, function, arguments, inputs, tuple(self.stack.paths), follows=follows)
        self._name_layer(node, LayerCall.of(name, args, kwargs))
        node.source = self._source(node)
        given = dict(zip(inputs, tensors, strict=True))
        if node.layer is None:
            self._visit(node, given)

        versions = list(map(_version, tensors))
        output = function(*args, **kwargs)
        outputs = _flat(output, Tensor)
        node.writes = frozenset(
            v.memory for v, t, old in zip(inputs, tensors, versions, strict=True) if _version(t) != old
        )
        self._is_repeatable &= name not in _GIVES_MEMORY
        if not outputs and name in _GIVES_VALUES:
            node.answer = [output]
        if outputs or node.writes or node.answer:
            self._sources.follow(tensors, outputs)
            self.attended.follow(name, args, tensors, outputs, self._modules[self.stack.innermost])
            self._append(node, outputs)
        if node.layer is not None and (changed := self._visit(node, {**given, node.outputs[0]: output})) is not None:
            self.values[output := changed] = node.outputs[0]
        return output

    def _source(self, node: Node) -> Source:
        sources = [value.source for value in node.inputs] + [earlier.source for earlier in node.follows]
        source = max(sources, key=lambda source: source.rank, default=_NO_SOURCE)
        if source.is_raw and (node.layer is not None or node.op == "embedding"):
            return source._replace(rank=self._ranks.setdefault(source.position, len(self._ranks) + 1))
        return source

    def _name_layer(self, node: Node, call: LayerCall | None) -> None:
        if call and (key := self._sources.key(call.weight)):
            path = self.stack.innermost
            node.layer = layer_name(path, self._modules[path], key, call.kind)
            node.number = len(self.tape.calls.setdefault(node.layer, []))
            self.tape.calls[node.layer].append(node)

    def _append(self, node: Node, outputs: list[Tensor]) -> None:
        is_static = not node.follows and all(value.is_static for value in node.inputs)
        for value in node.operands:
            value.readers.append(node)
        for overwritten in (value for memory in node.writes for value in self._static_in.pop(memory, ())):
            if overwritten.node:
                overwritten.is_static = False
            else:  # the model's own state, which a second run would move again
                self._is_repeatable = False
        for tensor in outputs:
            node.outputs.append(self._new(tensor, node=node, is_static=is_static, source=node.source))
            if self._is_own(tensor):  # handed back as it is, as by `to`
                del self.values[tensor]
        self._last_writer |= dict.fromkeys(node.writes, node)
        self.tape.nodes.append(node)
        self.tape.repeatable += self._is_repeatable

    def _visit(self, node: Node, tensors: Mapping[Value, Tensor]) -> Tensor | None:
        is_wanted = bool(self.visitor.wants(node))
        changed = self.visitor.visit(node, tensors) if is_wanted else None
        if self.until and (node.layer is not None or is_wanted) and self.until(self.tape):
            raise StopForward
        return changed


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


# As utils/nested.py, but for what ops take and give: these look into slices, and are many times faster.


def _flat(value: Any, kind: type) -> list[Any]:
    return [value] if isinstance(value, kind) else [found for item in _items(value) for found in _flat(item, kind)]


def _items(value: Any) -> Iterator[Any] | Sequence[Any]:
    if isinstance(value, dict):
        return iter(value.values())
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return value if isinstance(value, list | tuple) else ()


def _replaced(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, list | tuple | dict | slice) or isinstance(value, torch.Size):
        return value
    items = [_replaced(item, kind, function) for item in _items(value)]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return slice(*items) if isinstance(value, slice) else items if isinstance(value, list) else tuple(items)
