"""An analysis as the plain data that a weights-only checkpoint can hold."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from prunekit.analysis.analysis import Analysis
from prunekit.analysis.sites import Site, Sites
from prunekit.cost.widths import CostModel
from prunekit.graph import Graph, Group, Layer
from prunekit.graph.reasons import OP, OUTPUT, RISK, FreezeReason, reaches_output
from prunekit.graph.samples import Input
from prunekit.graph.structure import Branch, Edges, Output, Structure

_KINDS = (Analysis, CostModel, Graph, Group, Layer, FreezeReason, Structure, Edges, Branch, Input, Output, Site, Sites)
_TYPES = {kind.__name__: kind for kind in _KINDS}


def to_state(analysis: Analysis) -> dict[str, Any]:
    tensors: dict[int, torch.Tensor] = {}  # an array that is shared is saved once

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in tensors:
                tensors[id(value)] = torch.tensor(value.astype(np.int32) if value.dtype == np.int64 else value)
            return tensors[id(value)]
        if is_dataclass(value):
            return {"__type__": type(value).__name__, **{f.name: plain(getattr(value, f.name)) for f in fields(value)}}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else value

    return plain(analysis)


def from_state(state: dict[str, Any]) -> Analysis:
    arrays: dict[int, np.ndarray] = {}

    def rebuilt(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return arrays.setdefault(id(value), value.cpu().numpy())
        if isinstance(value, dict):
            items = {key: rebuilt(item) for key, item in value.items()}
            if "frozen_because" in items and items.get("__type__") == "Group":
                items["freeze_reason"] = _reason_of_format_1(items.pop("frozen_because"), items.pop("is_spared", False))
            return _TYPES[items.pop("__type__")](**items) if "__type__" in items else items
        return [rebuilt(item) for item in value] if isinstance(value, list) else value

    return rebuilt(state)


def _reason_of_format_1(text: str | None, is_spared: bool) -> FreezeReason | None:
    """Format 1 holds the words alone."""
    if text is None:
        return None
    return FreezeReason(RISK if is_spared else OUTPUT if text == reaches_output("").text else OP, text)
