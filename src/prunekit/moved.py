"""The import paths of earlier releases, which keep working."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Old module: today's, both under `prunekit`.
MOVED = {
    "blame": "utils.user_code",
    "callbacks.added_loss": "trainer.added_loss",
    "callbacks.batches": "trainer.batches",
    "callbacks.calibration": "trainer.calibration",
    "callbacks.distillation_ranks": "trainer.distillation_ranks",
    "callbacks.distillation_run": "trainer.distillation_run",
    "callbacks.dry_step": "trainer.dry_step",
    "callbacks.guests": "trainer.extra_parameters",
    "callbacks.neighbours": "trainer.other_callbacks",
    "callbacks.spawn": "trainer.spawn",
    "callbacks.task_loss": "trainer.task_loss",
    "callbacks.watching": "trainer.step_tracing",
    "closures": "utils.closures",
    "commands.arguments": "commands.shared.arguments",
    "commands.classes": "commands.shared.classes",
    "commands.loading": "commands.shared.loading",
    "commands.parser_errors": "commands.shared.parser_errors",
    "commands.running": "commands.shared.example_input",
    "commands.stored_options": "commands.shared.stored_options",
    "commands.trainer_cli": "commands.shared.trainer_cli",
    "conform": "checkpoint.resizing",
    "cut": "surgery.cut",
    "data.coco": "data.formats.coco",
    "data.folders": "data.formats.folders",
    "data.idx": "data.formats.idx",
    "data.voc": "data.formats.voc",
    "devices": "utils.gpus",
    "distill.calls": "distill.teacher.calls",
    "distill.channels": "distill.alignment.connector_axes",
    "distill.lesson": "distill.step_recording",
    "distill.narrowing": "distill.alignment.kept_channels",
    "distill.shortcut": "distill.teacher.early_exit",
    "exporting.stand_in": "exporting.evaluation",
    "exporting.subject": "exporting.prepared",
    "files": "utils.files",
    "forwards": "utils.forwards",
    "hooks": "utils.hooks",
    "keys": "checkpoint.keys",
    "nested": "utils.nested",
    "options": "utils.options",
    "plan": "checkpoint.plan",
    "program": "graph.program",
    "pruning.analysis": "analysis",
    "pruning.batch_norm": "pruning.calibration.batch_norm",
    "pruning.fisher_scores": "pruning.importance.fisher",
    "pruning.folding": "pruning.reconstruction.folding",
    "pruning.gradient_taps": "pruning.importance.gradient_taps",
    "pruning.passes": "pruning.calibration.passes",
    "pruning.patches": "pruning.calibration.patches",
    "pruning.ranks": "utils.ranks",
    "pruning.saving": "analysis.state",
    "pruning.solver": "pruning.reconstruction.lasso_solver",
    "pruning.sparing": "pruning.risky_groups",
    "pruning.spool": "pruning.calibration.disk_cache",
    "pruning.statistics": "pruning.reconstruction.statistics",
    "pruning.survey": "pruning.calibration.layer_inputs",
    "pruning.sweep": "pruning.reconstruction.sweep",
    "quiet": "utils.isolation",
    "rehearsal": "analysis.rehearsal",
    "rehearsal.neutral_ops": "analysis.rehearsal.neutral_ops",
    "rehearsal.search": "analysis.rehearsal.search",
    "rehearsal.trial": "analysis.rehearsal.trial",
    "samples": "graph.samples",
    "scratch": "utils.model_copies",
}


class MovedModules(MetaPathFinder, Loader):
    """Imports today's module under its old path. Both paths give the same object."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and inner in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{__package__}.{MOVED[module.__name__.partition('.')[2]]}")
