"""Writes tests/fixtures/release_1. Run it in an empty folder, with release 0.1.0 (commit 4c0b49c) installed."""

import inspect
import json
import pkgutil
import shutil
import sys
from pathlib import Path

import torch
from pytorch_lightning.callbacks import LambdaCallback

import prunekit
from prunekit.commands import COMMANDS
from prunekit.commands.recipes import bundled
from prunekit.commands.trainer_cli import build_cli

sys.path.insert(0, str(Path(__file__).parent))
import interface
import runs

OUT = Path(__file__).parents[1] / "fixtures" / "release_1"
USED_IN_DOCS = """program.Program pruning.calibration.Calibration pruning.repair.repair checkpoint.read_checkpoint
commands.trainer_cli.build_cli tasks.base.TASK_ENTRY files.write_text graph.Op graph.rule""".split()  # noqa: SIM905
WITH_METHODS = ("Plan", "GroupFisherPruner", "LassoPruner", "Distiller")
CLASSIFIER = """
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args: {model: small_resnet, model_args: {in_channels: 3, widths: [8]}, optimizer: sgd, lr: 0.05,
              schedule: constant}
data:
  class_path: prunekit.data.ImageFolderDataModule
  init_args: {root: colours, image_size: 8}
trainer:
  max_epochs: 2
  accelerator: cpu
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: prunekit.GroupFisherPruningCallback
      init_args: {keep: 0.7, interval: 1, end_step: 1, round_to: 1}
    - class_path: prunekit.DistillationCallback
      init_args:
        terms: [{student: net, teacher: net, loss: {class_path: prunekit.losses.KLDivergence}}]
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: classifier_report}
"""
DETECTOR = """
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args: {model: small_ssd, model_args: {widths: [4, 4, 4], size: [48, 48], topk_candidates: 5}}
data:
  class_path: prunekit.data.VOCDataModule
  init_args: {root: shapes}
trainer: {max_epochs: 1, accelerator: cpu, logger: false, enable_checkpointing: false, enable_progress_bar: false}
"""


def import_paths():
    paths = [f"prunekit.{name}" for name in USED_IN_DOCS]
    for home in ("prunekit", "prunekit.losses", "prunekit.connectors", "prunekit.tasks", "prunekit.data"):
        paths += [f"{home}.{name}" for name in pkgutil.resolve_name(home).__all__]
    paths += [f"prunekit.errors.{name}" for name, value in vars(prunekit.errors).items() if inspect.isclass(value)]
    paths.remove("prunekit.errors.Iterable")
    for name in WITH_METHODS:
        paths += [f"prunekit.{name}.{member}" for member in dir(getattr(prunekit, name)) if not member.startswith("_")]
    # A checkpoint or a saved config.yaml names a class by the module that defines it.
    classes = [found for path in paths if inspect.isclass(found := pkgutil.resolve_name(path))]
    return sorted({*paths, *(f"{found.__module__}.{found.__name__}" for found in classes)})


def plan_of(make, noise):
    module = runs.Net()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1 + noise * torch.randn(parameter.shape, generator=NOISE))
    runs.fit(module, [make()], 2)
    return runs.kept(module)


def write_json(name, content):
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    (OUT / name).write_text(f"{{\n{rows}\n}}\n")


NOISE = torch.Generator().manual_seed(0)
OUT.mkdir(exist_ok=True)
write_json("names.json", {path: interface.describe(path) for path in import_paths()})
write_json("commands.json", {"recipes by name": list(bundled()), **{name: interface.flags(name) for name in COMMANDS}})

plans = {name: plan_of(make, 0) for name, make in runs.PLANS.items()}
for name, make in runs.PLANS.items():
    # A thousand times what another CPU's rounding does.
    assert all(plan_of(make, 1e-3) == plans[name] for _ in range(3)), f"The margins of {name} are too narrow."
write_json("plans.json", plans)

results = {}
for name, make in runs.RESUMED.items():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    runs.fit(half := runs.Net(), [*make(), stop], 2).save_checkpoint(OUT / name)
    runs.fit(whole := runs.Net(1), make(), 2, OUT / name)
    results[name] = {"saved": runs.outputs(half), "resumed": runs.outputs(whole), "kept": runs.kept(whole)}

runs.write_data()
for name, recipe in (("classifier", CLASSIFIER), ("detector", DETECTOR)):
    Path("recipe.yaml").write_text(recipe)
    cli = build_cli("fit", ["-c", "recipe.yaml"])
    cli.run()
    cli.trainer.save_checkpoint(OUT / f"{name}_v1.ckpt", weights_only=name == "detector")
    shutil.move("config.yaml", OUT / f"{name}_config_v1.yaml")
    results[name] = build_cli("test", [f"--ckpt_path={OUT}/{name}_v1.ckpt"]).run()[0]
shutil.copy("classifier_report/report.json", OUT / "report_v1.json")
write_json("results.json", results)
