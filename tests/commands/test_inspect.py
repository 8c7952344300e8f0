"""The pruner's options on `prunekit inspect`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch import nn
from torchvision.models import VisionTransformer

from prunekit import prune
from prunekit.cli import main
from prunekit.errors import BudgetError
from prunekit.pruning.resources import Resource

HERE = "tests.commands.test_inspect"


class Features(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.a, self.fc = nn.Linear(4, 32), nn.Linear(32, 2)

    def forward(self, x):
        return {"feats": (x := self.a(x).relu()), "logits": self.fc(x)}


class Tiles(Resource):
    name = "tiles"

    def __init__(self, size: int = 16):
        self.size = size

    def measure(self, model, analysis, *, progress, budget=None):
        return model.fc.out_features

    def cost_function(self, analysis, measurements):
        return lambda counts: measurements + np.ceil(counts[0] / self.size)


def inspected(capsys, *argv):
    assert main(["inspect", *argv, "--input_shape", "1x4", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "smallest"),
    [
        ([], 1),
        (["--ignore_outputs", "*feats*"], 8 / 32),
        (["--ignore_outputs", "*feats*", "--min_group_keep", "0.6"], 24 / 32),
        (["--ignore_outputs", "*feats*", "--resource", f"{HERE}.Tiles"], (2 + 1) / (2 + 2)),
        (["--ignore_outputs=*feats*", f"--resource={{class_path: {HERE}.Tiles, init_args: {{size: 4}}}}"], 4 / 10),
    ],
)
def test_options_move_the_smallest_budget(options, smallest, capsys):
    assert inspected(capsys, f"{HERE}.Features", *options)["smallest_keep"] == pytest.approx(smallest)


def test_heads_are_shown_as_heads_and_a_held_embedding_counts_toward_the_smallest_budget(capsys):
    arguments = "{image_size: 8, patch_size: 4, num_layers: 1, num_heads: 4, hidden_dim: 32, mlp_dim: 16}"
    command = ["inspect", "torchvision.models.VisionTransformer", "--args", arguments, "--input_shape", "1x3x8x8"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert re.search(r"self_attention\S* +4 heads x 8 .* yes", text)
    assert re.search(r"conv_proj +32 .* if needed", text)
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(group["heads"], group["head_size"]) for group in found["groups"] if "heads" in group] == [(4, 8)]

    model = VisionTransformer(**yaml.safe_load(arguments))
    with pytest.raises(BudgetError):
        prune(model, torch.rand(1, 3, 8, 8), keep=found["smallest_keep"] - 0.01)
    assert prune(model, torch.rand(1, 3, 8, 8), keep=found["smallest_keep"] + 1e-6).kept


def test_options_come_from_the_recipes_pruner(capsys):
    resource = {"class_path": f"{HERE}.Tiles", "init_args": {"size": 4}}
    options = {"ignore_outputs": ["*feats*"], "min_group_keep": 0.5, "resource": resource}
    pruner = {"class_path": "prunekit.GroupFisherPruningCallback", "init_args": options}
    Path("recipe.yaml").write_text(json.dumps({"model": f"{HERE}.Features", "trainer": {"callbacks": [pruner]}}))
    found = inspected(capsys, "recipe.yaml")
    assert (found["resource"], found["smallest_keep"]) == ("tiles", pytest.approx((2 + 4) / (2 + 8)))


@pytest.mark.parametrize(("resource", "cause"), [("flop", "Choose one of"), ("no.Such", "nor a Resource")])
def test_unknown_resource_is_refused(resource, cause, capsys):
    assert main(["inspect", f"{HERE}.Features", "--resource", resource]) == 2
    assert cause in capsys.readouterr().err
