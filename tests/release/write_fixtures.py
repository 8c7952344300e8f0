"""Writes the fixtures of one format: `python -m tests.release.write_fixtures FORMAT`.

Run it with the checkout of the release that writes that format first on PYTHONPATH: commit 0194c1c for format 2.
`--interface` also records that release's documented names, flags and recipes. Format 1 is from commit 4c0b49c, which
had only some of these runs.
"""

import argparse
import inspect
import json
import pkgutil
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from pytorch_lightning.callbacks import LambdaCallback

import prunekit
from prunekit.checkpoint.versions import VERSION
from prunekit.commands import COMMANDS
from prunekit.commands.recipes import bundled
from prunekit.commands.trainer_cli import build_cli
from tests.pruning.latency.fake_clock import FakeClock
from tests.release import interface, runs

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDER = FIXTURES / f"release_{VERSION}"
PUBLIC_MODULES = ("prunekit", "prunekit.losses", "prunekit.connectors", "prunekit.tasks", "prunekit.data")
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
    - class_path: prunekit.AutoPruningCallback
      init_args: {keep: 0.7, round_to: 1, start_step: 0}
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


def fixture(name, suffix):
    return FOLDER / f"{name}_v{VERSION}{suffix}"


def write_json(path, content):
    rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text(f"{{\n{rows}\n}}\n")


def write_run(name, run):
    path = fixture(name, ".ckpt")
    saved = {}

    def save(trainer, module):
        if trainer.current_epoch + 1 == run.epochs // 2:
            trainer.save_checkpoint(path)
            saved.update(saved=module(runs.IMAGES[:4]).tolist(), saved_kept=runs.kept(module))

    runs.fit(run.module(), [*run.callbacks(), LambdaCallback(on_train_epoch_end=save)], run.epochs)
    runs.fit(resumed := run.module(1), run.callbacks(), run.epochs, path)
    return {**saved, "resumed": runs.outputs(resumed), "kept": runs.kept(resumed)}


def write_encoder():
    model = runs.encoder()
    prunekit.prune(model, runs.TOKENS, keep=0.5, round_to=1).save(fixture("encoder", ".json"))
    prunekit.export(model, runs.TOKENS, fixture("encoder", ".safetensors"))
    return model(runs.TOKENS).tolist()


def write_edits():
    """Each kind in a cut of its own, so that all are there. Format 3 is the first that has them."""
    model = runs.Patches()
    for kind in ("tokens", "resolution", "depth"):
        plan = prunekit.prune(model, runs.IMAGES[:1], keep=0.85, data=[runs.IMAGES], cuts=(kind,))
    plan.save(fixture("edits", ".json"))
    prunekit.export(model, runs.IMAGES[:1], fixture("edits", ".safetensors"))
    return {"edits": plan.edits, "outputs": runs.outputs(model)}


def write_task(name, recipe):
    Path("recipe.yaml").write_text(recipe)
    cli = build_cli("fit", ["-c", "recipe.yaml"])
    cli.run()
    cli.trainer.save_checkpoint(fixture(name, ".ckpt"), weights_only=name == "detector")
    shutil.move("config.yaml", fixture(f"{name}_config", ".yaml"))
    return build_cli("test", [f"--ckpt_path={fixture(name, '.ckpt')}"]).run()[0]


def public_paths():
    return [f"{module}.{name}" for module in PUBLIC_MODULES for name in pkgutil.resolve_name(module).__all__]


def stored_class_paths():
    """How a saved config.yaml spells each public class, and how a checkpoint or a pickle spells those that it holds."""
    classes = [found for path in public_paths() if inspect.isclass(found := pkgutil.resolve_name(path))]
    parser = ArgumentParser()
    parser.add_argument("--classes", type=list[type])
    in_configs = yaml.safe_load(parser.dump(parser.parse_object({"classes": classes})))["classes"]
    pickled = [cls for cls in classes if issubclass(cls, torch.nn.Module) or cls.__name__.endswith("DataModule")]
    pickled.append(type(prunekit.load_pruned(runs.encoder(), fixture("encoder", ".safetensors")).self_attn))
    return sorted({*in_configs, *(f"{cls.__module__}.{cls.__name__}" for cls in pickled)})


def write_interface():
    checkout, paths = Path(prunekit.__file__).parents[2], public_paths()
    for file in [*checkout.glob("docs/**/*.md"), *checkout.glob("recipes/*.py")]:
        for module, names in re.findall(r"(?m)^from (prunekit\S*) import (.*)", file.read_text(encoding="utf-8")):
            paths += [f"{module}.{name}" for name in names.split(", ")]
    paths += [f"prunekit.errors.{name}" for name in vars(prunekit.errors) if name.endswith("Error")]
    paths += [f"prunekit.Plan.{name}" for name in ("save", "load", "apply", "of")]
    write_json(FIXTURES / "released_names.json", {path: interface.describe(path) for path in sorted(set(paths))})
    flags = {name: interface.flags(name) for name in COMMANDS}
    write_json(FIXTURES / "released_commands.json", {"recipes by name": list(bundled()), **flags})


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("format", type=int, choices=[VERSION], help="the one that the imported prunekit writes")
    parser.add_argument("--interface", action="store_true")
    options = parser.parse_args()
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        patch.setenv("PRUNEKIT_CACHE", scratch)
        FakeClock().install(patch)
        runs.write_data()
        results = {name: write_run(name, run) for name, run in runs.RUNS.items()}
        results["encoder"] = write_encoder()
        if options.format >= 3:
            results["edits"] = write_edits()
        results["classifier"] = write_task("classifier", CLASSIFIER)
        results["detector"] = write_task("detector", DETECTOR)
        results["class paths"] = stored_class_paths()
        shutil.copy("classifier_report/report.json", fixture("report", ".json"))
        write_json(FOLDER / "results.json", results)
    if options.interface:
        write_interface()


if __name__ == "__main__":
    main()
