"""Each recipe and fragment runs for a few steps, on generated data."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import prunekit
from prunekit.cli import main
from prunekit.commands.recipes import bundled
from prunekit.commands.shared.loading import load
from prunekit.commands.trainer_cli import build_cli
from prunekit.data import write_shapes
from tests.data.files import coco, coco_content, image
from tests.data.test_classification import idx

SHORT = ["--trainer.max_epochs=3", "--trainer.enable_progress_bar=false", "--trainer.num_sanity_val_steps=0"]
SHORT += ["--trainer.accelerator=cpu", "--trainer.check_val_every_n_epoch=3", "--data.num_workers=0"]


def recipe_text(name):
    return bundled()[name].read_text(encoding="utf-8")


def fit(recipe, *options):
    assert main(["recipes", recipe]) == 0
    assert main(["fit", "-c", recipe, *SHORT, *options]) == 0


def kept_flops(path):
    pruned = load(checkpoint=path)
    dense = pruned.module.build(pruned.module.hparams["num_classes"])
    example = pruned.example_input()
    return prunekit.count(pruned.network, example).macs / prunekit.count(dense, example).macs


def sooner(recipe):
    """The recipe's own callbacks, with the pruner's schedule cut to a few steps."""
    callbacks = yaml.safe_load(recipe_text(recipe))["trainer"]["callbacks"]
    callbacks[0]["init_args"].update(interval=1, end_step=2)
    return f"--trainer.callbacks={json.dumps(callbacks)}"


def untimed(recipe):
    """The recipe's own callbacks, with a budget in FLOPs, and without the report's timing."""
    text = recipe_text(recipe).replace("latency: true", "latency: false").replace(": latency", ": flops")
    callbacks = yaml.safe_load(text)["trainer"]["callbacks"]
    return f"--trainer.callbacks={json.dumps(callbacks)}"


def voc_with_trainval():
    lists = write_shapes("data/bccd", train=5, val=0, test=1, size=48) / "ImageSets/Main"
    (lists / "train.txt").rename(lists / "trainval.txt")
    (lists / "val.txt").unlink()


def test_fashion_recipes_train_then_halve():
    idx("data/fashion-mnist")
    fit("fashion_resnet8.yaml")
    fit("fashion_resnet8_auto.yaml", untimed("fashion_resnet8_auto.yaml"))
    assert 0.4 < kept_flops("runs/fashion_resnet8_auto/pruned.ckpt") <= 0.5
    fit("fashion_resnet8_fisher.yaml", sooner("fashion_resnet8_fisher.yaml"))
    assert 0.4 < kept_flops("runs/fashion_resnet8_fisher/pruned.ckpt") <= 0.5
    fit("fashion_resnet8_lasso_distilled.yaml")
    assert 0.4 < kept_flops("runs/fashion_resnet8_lasso_distilled/pruned.ckpt") <= 0.5


def test_bccd_ssd_recipe_trains():
    voc_with_trainval()
    fit("bccd_ssd.yaml")
    assert torch.load("runs/bccd_ssd/dense.ckpt")["global_step"] == 3


@pytest.mark.slow
def test_bccd_retinanet_recipes_train_then_prune():
    voc_with_trainval()
    fit("bccd_retinanet.yaml", "--model.backbone_weights=null", "--model.model_args={min_size: 64, max_size: 64}")
    fit("bccd_retinanet_auto.yaml", untimed("bccd_retinanet_auto.yaml"))
    assert 0.4 < kept_flops("runs/bccd_retinanet_auto/pruned.ckpt") <= 0.45
    for name in ("bccd_retinanet_fisher", "bccd_retinanet_fisher_cwd"):
        fit(f"{name}.yaml", sooner(f"{name}.yaml"))
        assert 0.4 < kept_flops(f"runs/{name}/pruned.ckpt") <= 0.5


@pytest.mark.slow
def test_coco_recipe_takes_a_few_steps():
    for split in ("train2017", "val2017"):
        coco(coco_content((1, 13, 90)), f"data/coco/annotations/instances_{split}.json", images=f"data/coco/{split}")
    small = ["--model.weights=null", "--model.num_classes=3", "--model.model_args={min_size: 64, max_size: 96}"]
    fit("coco_retinanet_r50_fisher.yaml", *small, "--model.lr=1e-6", sooner("coco_retinanet_r50_fisher.yaml"))
    assert 0.45 < kept_flops("runs/coco_retinanet_r50_fisher/pruned.ckpt") <= 0.5


@pytest.mark.slow
def test_imagenet_recipe_takes_a_few_steps():
    for path in ("train/n01/a", "train/n02/a", "val/n01/a", "val/n02/a"):
        image(f"data/imagenet/{path}.JPEG", format="JPEG")
    small = ["--model.weights=null", "--data.image_size=64"]
    fit("imagenet_resnet50_fisher.yaml", *small, sooner("imagenet_resnet50_fisher.yaml"))
    assert 0.45 < kept_flops("runs/imagenet_resnet50_fisher/pruned.ckpt") <= 0.5


@pytest.mark.parametrize(
    ("fragment", "name"),
    [
        ("group_fisher", "GroupFisherPruningCallback"),
        ("auto_pruning", "AutoPruningCallback"),
        ("auto_distillation", "DistillationCallback"),
        ("lasso", "LassoPruningCallback"),
        ("flops_report", "FLOPsReportCallback"),
        ("restore_pruned", "RestorePrunedCallback"),
    ],
)
def test_fragment_adds_its_callback_to_the_recipes_own(fragment, name):
    files = [f"--config={bundled()[file]}" for file in ("bccd_ssd.yaml", f"callbacks/{fragment}.yaml")]
    trainer = build_cli("fit", [*files, "--model.num_classes=3"]).trainer
    assert sum(isinstance(callback, getattr(prunekit, name)) for callback in trainer.callbacks) == 1
    assert trainer.checkpoint_callback.filename == "dense"


@pytest.mark.slow
def test_demo_halves_a_detector_that_still_detects():
    subprocess.run([sys.executable, bundled()["demo.py"]], check=True)
    dense, pruned = json.loads(Path("runs/demo/results.json").read_text()).values()
    assert pruned["MFLOPs"] <= dense["MFLOPs"] / 2
    assert min(dense["mAP"], pruned["mAP"]) > 0.6
