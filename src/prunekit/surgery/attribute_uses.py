"""What an attribute's name, and the code of its module's class, say about the number in it.

These are hints. With a trace the rehearsal proves them; without one, doubt is an error.
"""

import dis
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from prunekit.utils.ops import SIZED_RESHAPES, SIZED_SPLITS

_TAKE_SIZES = SIZED_RESHAPES | SIZED_SPLITS | {"rearrange", "narrow", "expand", "zeros", "new_zeros"}
_TAKE_SIZES |= {"layer_norm", "rms_norm"}
_RUNS_THE_MODEL = re.compile(r"forward.*|__call__|.*_step")
_REBUILDS = re.compile(r"fuse|reparam|merge|fold|deploy|reset|equivalent")
_BUILDERS = {"Conv1d", "Conv2d", "Conv3d", "Linear", "BatchNorm1d", "BatchNorm2d", "zeros", "eye"}

_HEAD_COUNT = re.compile(r"(?!.*dim)(.*heads|(.*_)?(n|num)?head|head_(num|count)|n_?h|h)", re.IGNORECASE)
_QUERIES = re.compile(r"(^|[._])(q|qk|qkv|query|queries|wq|in_proj)([._]|$)", re.IGNORECASE)
_ALL_HEADS = re.compile(r"^(?!.*(num_|max_|window)).*(head|attn|attention|inner|qkv)", re.IGNORECASE)
_WIDTH = re.compile(
    r"dim|width|chan|feat|hid|embe?d|planes|normalized|split|half|flat|d_model|(^|_)n?ch?\d?(_|$)", re.IGNORECASE
)
_NO_WIDTH = re.compile(
    r"ima?ge?|patch|window|grid|kernel|stride|batch|seq|token|quer|class|anchor|point|level|layer|group|frame|height"
    r"|resolution|area|pool|shift|ratio|(^|_)(h|w|hw|nc|len|length|max)$",
    re.IGNORECASE,
)


def names_head_count(name: str) -> bool:
    return bool(_HEAD_COUNT.fullmatch(name))


def names_queries(key: str) -> bool:
    """Whether a tensor's key is that of a layer which writes queries."""
    return bool(_QUERIES.search(key))


def names_attention_width(name: str) -> bool:
    """Whether a name is like `attn_dim` or `all_head_size`. So is `head_dim`: only the value tells those apart."""
    return bool(_ALL_HEADS.search(name)) and not names_head_count(name)


def names_width(name: str) -> bool | None:
    """Whether the name is that of a number of channels; None if it does not say."""
    return False if _NO_WIDTH.search(name) else True if _WIDTH.search(name) else None


def attribute_of(name: str) -> str:
    """The attribute that holds a number: "sizes" for "sizes[1]"."""
    return name.partition("[")[0]


def names_read(module: nn.Module) -> frozenset[str]:
    """Every attribute and global that the module's methods name, leaving out its constructor and its repr."""
    kind: Any = type(module)
    return _names_read(kind)


def size_arguments(module: nn.Module) -> dict[str, frozenset[str]]:
    """The attributes that a method hands to `view`, `split` and their like, with all the names in such methods."""
    kind: Any = type(module)
    return _size_arguments(kind)


@functools.lru_cache(maxsize=512)
def _names_read(kind: type) -> frozenset[str]:
    return frozenset(name for _, code in _methods(kind) for name in code.co_names)


@functools.lru_cache(maxsize=512)
def _size_arguments(kind: type) -> dict[str, frozenset[str]]:
    found: dict[str, frozenset[str]] = {}
    for _, code in _methods(kind):
        if _TAKE_SIZES.isdisjoint(code.co_names):
            continue
        instructions, in_call = list(dis.get_instructions(code)), False
        for this, following in pairwise(instructions):
            if this.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") and this.argval in _TAKE_SIZES:
                in_call = True
            elif this.opname.startswith(("STORE_", "RETURN_", "POP_TOP")):
                in_call = False
            elif this.opname == "LOAD_ATTR" and (in_call or following.opname.startswith("STORE_FAST")):
                found[this.argval] = found.get(this.argval, frozenset()).union(code.co_names)
    return found


def read_only_to_rebuild(kind: type) -> set[str]:
    """The attributes of `self` that methods read to fold or replace layers, and that no forward pass or step reads."""
    reads: dict[str, set[str]] = defaultdict(set)
    rebuilding = set()
    for name, code in _methods(kind):
        reads[name].update(_read_from_self(code))
        if _REBUILDS.search(name) or not _BUILDERS.isdisjoint(code.co_names):
            rebuilding.add(name)

    def reached_from(methods: Iterable[str]) -> set[str]:
        found = set(methods)
        while more := {name for method in found for name in reads.get(method, ())} - found:
            found |= more
        return found

    return reached_from(rebuilding) - reached_from(filter(_RUNS_THE_MODEL.fullmatch, reads))


def _read_from_self(code: CodeType) -> Iterator[str]:
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for this, following in pairwise(instructions):
        loaded = this.argval[-1:] if isinstance(this.argval, tuple) else (this.argval,)  # Python 3.13 loads two at once
        if loaded == ("self",) and following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield following.argval


def _methods(kind: type) -> Iterator[tuple[str, CodeType]]:
    """The code of each method by its name, and that of the functions inside it."""
    for base in kind.__mro__:
        if base is nn.Module:
            continue
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if name not in ("__init__", "__repr__", "extra_repr") and inspect.isfunction(function):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                yield from ((name, each) for each in _with_nested(code))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
