"""PyTorch Lightning callbacks that make a trained model smaller and faster."""

from typing import TYPE_CHECKING

from prunekit.utils.lazy import lazy_names

if TYPE_CHECKING:
    from prunekit.analysis import trace as trace
    from prunekit.callbacks.auto import AutoPruningCallback as AutoPruningCallback
    from prunekit.callbacks.distillation import DistillationCallback as DistillationCallback
    from prunekit.callbacks.fisher import GroupFisherPruningCallback as GroupFisherPruningCallback
    from prunekit.callbacks.lasso import LassoPruningCallback as LassoPruningCallback
    from prunekit.callbacks.pruning import PruningCallback as PruningCallback
    from prunekit.callbacks.report import FLOPsReportCallback as FLOPsReportCallback
    from prunekit.callbacks.restore import RestorePrunedCallback as RestorePrunedCallback
    from prunekit.checkpoint import load_pruned as load_pruned
    from prunekit.checkpoint.plan import Plan as Plan
    from prunekit.cost import count as count
    from prunekit.distill import Delivery as Delivery
    from prunekit.distill import Distiller as Distiller
    from prunekit.distill import Tap as Tap
    from prunekit.distill import Term as Term
    from prunekit.errors import PrunekitError as PrunekitError
    from prunekit.errors import PrunekitWarning as PrunekitWarning
    from prunekit.exporting import export as export
    from prunekit.pruning.auto.pruner import AutoPruner as AutoPruner
    from prunekit.pruning.fisher import GroupFisherPruner as GroupFisherPruner
    from prunekit.pruning.lasso import LassoPruner as LassoPruner
    from prunekit.pruning.latency import Latency as Latency
    from prunekit.pruning.prune import prune as prune
    from prunekit.pruning.pruner import Pruner as Pruner
    from prunekit.pruning.resources import Resource as Resource
    from prunekit.pruning.sweep import sweep as sweep
    from prunekit.utils.devices import least_busy_gpus as least_busy_gpus

__version__ = "0.2.0"

# Imported on first use, so that the algorithms load without Lightning and the command line starts quickly.
_HOMES = {
    "AutoPruner": "pruning.auto.pruner",
    "AutoPruningCallback": "callbacks.auto",
    "Delivery": "distill",
    "DistillationCallback": "callbacks.distillation",
    "Distiller": "distill",
    "FLOPsReportCallback": "callbacks.report",
    "GroupFisherPruner": "pruning.fisher",
    "GroupFisherPruningCallback": "callbacks.fisher",
    "LassoPruner": "pruning.lasso",
    "LassoPruningCallback": "callbacks.lasso",
    "Latency": "pruning.latency",
    "Pruner": "pruning.pruner",
    "PruningCallback": "callbacks.pruning",
    "Resource": "pruning.resources",
    "Plan": "checkpoint.plan",
    "PrunekitError": "errors",
    "PrunekitWarning": "errors",
    "RestorePrunedCallback": "callbacks.restore",
    "Tap": "distill",
    "Term": "distill",
    "count": "cost",
    "export": "exporting",
    "least_busy_gpus": "utils.devices",
    "load_pruned": "checkpoint",
    "prune": "pruning.prune",
    "sweep": "pruning.sweep",
    "trace": "analysis",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = lazy_names(__name__, {**_HOMES, "connectors": "connectors", "losses": "losses"})
