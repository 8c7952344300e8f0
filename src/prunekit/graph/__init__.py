"""From a forward pass to channel groups, and to the edges between layers."""

from prunekit.graph.groups import Graph, Group, Layer
from prunekit.graph.op import Op, rule
from prunekit.graph.structure import Structure
from prunekit.graph.tracer import Tracer

__all__ = ["Graph", "Group", "Layer", "Op", "Structure", "Tracer", "rule"]
