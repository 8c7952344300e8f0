"""What is logged of one step."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from prunekit.graph import Graph

# How torch's pruning, weight norm and parametrizations name the tensors from which they compute a weight.
_PART_OF_WEIGHT = re.compile(r"parametrizations\.(\w+)\..+$|(\w+)_(?:orig|mask|g|v)$")


@dataclass(eq=False, slots=True)
class Value:
    """Stands for a tensor of the step. Its lineage and what follows are filled in when its op is signed."""

    serial: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    lineage: int = 0  # 0 if it does not depend on any weight
    may_shrink: bool = False
    is_static: bool = False  # computed from weights alone
    weight: str = ""  # its state_dict key, if it is one of the model's own


@dataclass(eq=False, slots=True)
class Entry:
    """One op of the step."""

    name: str  # of an op; or the path of a module that is logged whole
    args: Any
    kwargs: Any
    output: Any
    inputs: list[Value]
    outputs: list[Value]
    module: str = ""  # the innermost one that was running, if the log follows that
    signature: int | None = None  # None for an op that cannot tie channels
    line: str = ""  # the user's, for an op whose signature was new
    is_module: bool = False


@dataclass
class StepLog:
    """Plain data, which can be sent to another rank. A step that repeats an earlier one has no entries.

    Attributes:
        new: The positions in `entries` of the ops that touch prunable channels in a way not seen before.
        results: The serials of the values that the step trains on.
        failure: The last op that raised an error.
    """

    entries: list[Entry] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    results: set[int] = field(default_factory=set)
    failure: Entry | None = None

    def signatures(self) -> set[int]:
        return {entry.signature for entry in self.entries if entry.signature is not None}

    def ending_in_failure(self) -> "StepLog":
        assert self.failure is not None
        entries, new = [*self.entries, self.failure], [*self.new, len(self.entries)]
        return StepLog(entries, new, {self.failure.output.serial}, self.failure)


def traced_key(graph: Graph, key: str) -> str:
    """The key under which the graph knows a tensor. A weight that was masked after the trace has become several."""
    return key if key in graph.tensors else _PART_OF_WEIGHT.sub(lambda match: match[1] or match[2], key)
