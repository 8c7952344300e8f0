"""Noticing a step that connects the layers in a way that no trace has seen, and judging the cuts against it."""

from prunekit.analysis.wiring.conflicts import Conflict, find_conflicts
from prunekit.analysis.wiring.op_log import OpLog
from prunekit.analysis.wiring.replay import replay
from prunekit.analysis.wiring.step_log import StepLog

__all__ = ["Conflict", "OpLog", "StepLog", "find_conflicts", "replay"]
