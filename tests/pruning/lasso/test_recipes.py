"""The SSD recipes, for a few steps on generated images."""

import json
import math

import pytest
import torch
import yaml

from prunekit.cli import main
from prunekit.commands.shared.loading import load
from prunekit.data import write_shapes
from tests.commands.test_recipes import fit, kept_flops, recipe_text, voc_with_trainval

RECIPE, PRUNED = "voc_ssd300_lasso.yaml", "runs/voc_ssd300_lasso/pruned.ckpt"
SMALL = ["--model.model=small_ssd", "--model.model_args={widths: [10, 20, 30], size: [32, 32]}"]


def devkit():
    for year in ("VOC2007", "VOC2012"):
        lists = write_shapes(f"data/VOCdevkit/{year}", train=2, val=0, test=1, size=48) / "ImageSets/Main"
        (lists / "train.txt").rename(lists / "trainval.txt")
        (lists / "val.txt").unlink()


def settings(recipe):
    return yaml.safe_load(recipe_text(recipe))


@pytest.mark.slow
def test_bccd_recipe_halves_the_small_ssd():
    voc_with_trainval()
    fit("bccd_ssd.yaml")
    fit("bccd_ssd_lasso.yaml")
    assert 0.5 < kept_flops("runs/bccd_ssd_lasso/pruned.ckpt") < 0.52


@pytest.mark.slow
def test_voc_recipe_prunes_a_narrow_ssd_as_its_options_say():
    devkit()
    fit("voc_ssd300.yaml", *SMALL, "--model.backbone_weights=null")
    assert settings(RECIPE)["model"]["init_args"]["model"] == "ssd300_vgg16"
    for ratio, exclude, inner_width, head_width in ((0.2, "[]", 24, 24), (0.5, "[net.head.*]", 15, 30)):
        fit(RECIPE, *SMALL, f"--trainer.callbacks.prune_ratio={ratio}", f"--trainer.callbacks.exclude={exclude}")
        inner, read_by_heads = load(checkpoint=PRUNED).network.backbone.stages[2][1:]
        assert (inner[0].out_channels, read_by_heads[0].out_channels) == (inner_width, head_width)
    assert main(["test", "--ckpt_path", PRUNED]) == 0


@pytest.mark.slow
def test_a_voc_recipe_takes_a_few_steps_at_full_size():
    devkit()
    _, saver, lasso = settings(RECIPE)["trainer"]["callbacks"]
    lasso["init_args"].update(prune_ratio=0.5, exclude=["net.head.*"], samples=1, refine=False)
    short = [
        "--data.batch_size=1",
        "--trainer.limit_train_batches=1",
        f"--trainer.callbacks={json.dumps([lasso, saver])}",
    ]
    fit(RECIPE, "--model.checkpoint=null", *short)
    weights = torch.load(PRUNED)["state_dict"]
    assert weights["net.backbone.features.21.weight"].shape == (512, 256, 3, 3)
    assert math.isfinite(sum(tensor.sum() for tensor in weights.values()))
