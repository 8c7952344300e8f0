"""The SSD recipes, for a few steps on generated images."""

import json
import math

import pytest
import torch
import yaml

from prunekit.cli import main
from prunekit.commands.recipes import recipe_text
from prunekit.commands.shared.loading import load
from prunekit.data import write_shapes
from tests.commands.test_recipes import fit, kept_flops, voc_with_trainval

ROWS = [(scope, percent) for scope in ("backbone", "all") for percent in (20, 30, 40, 50)]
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
def test_every_voc_recipe_prunes_a_narrow_ssd_as_its_name_says():
    devkit()
    fit("voc_ssd300.yaml", *SMALL, "--model.backbone_weights=null")
    for scope, percent in ROWS:
        name = f"voc_ssd300_lasso_{scope}_{percent}"
        assert settings(f"{name}.yaml")["model"]["init_args"]["model"] == "ssd300_vgg16"
        fit(f"{name}.yaml", *SMALL)
        inner, read_by_heads = load(checkpoint=f"runs/{name}/pruned.ckpt").network.backbone.stages[2][1:]
        left = 30 * (100 - percent) // 100
        assert inner[0].out_channels == left
        assert read_by_heads[0].out_channels == (30 if scope == "backbone" else left)
    assert main(["test", "--ckpt_path", f"runs/{name}/pruned.ckpt"]) == 0


@pytest.mark.slow
def test_a_voc_recipe_takes_a_few_steps_at_full_size():
    devkit()
    recipe = "voc_ssd300_lasso_backbone_50.yaml"
    lasso, _, saver = settings(recipe)["trainer"]["callbacks"]
    lasso["init_args"].update(samples=1, refine=False)
    short = [
        "--data.batch_size=1",
        "--trainer.limit_train_batches=1",
        f"--trainer.callbacks={json.dumps([lasso, saver])}",
    ]
    fit(recipe, "--model.checkpoint=null", *short)
    weights = torch.load(f"runs/{recipe[:-5]}/pruned.ckpt")["state_dict"]
    assert weights["net.backbone.features.21.weight"].shape == (512, 256, 3, 3)
    assert math.isfinite(sum(tensor.sum() for tensor in weights.values()))
