"""From a forward pass to channel groups."""

from prunekit.graph.groups import Graph, Group, Layer
from prunekit.graph.op import Op, rule
from prunekit.graph.resolve import resolve
from prunekit.graph.tracer import Tracer

__all__ = ["Graph", "Group", "Layer", "Op", "Tracer", "resolve", "rule"]
