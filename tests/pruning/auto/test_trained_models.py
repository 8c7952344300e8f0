"""What a cut does to a trained classifier: with few samples, with computed weights, and by its own figures."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils import prune as masking

import prunekit
from prunekit import AutoPruner, LassoPruner
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from tests.graph.layer_cases import old_weight_norm
from tests.pruning.auto.test_pruner import fitted_and_held_out

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
_GENERATOR = torch.Generator().manual_seed(0)
Y = torch.arange(3000) % 10
X = torch.randn(10, 32, generator=_GENERATOR)[Y] + torch.randn(3000, 32, generator=_GENERATOR)


@functools.cache
def _trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(2000, (100, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    return model


def trained():
    return copy.deepcopy(_trained())


@torch.no_grad()
def accuracy(model):
    return float((model(X[2000:]).argmax(1) == Y[2000:]).float().mean())


@pytest.mark.parametrize("samples", [1, 4, 12, 20, 40])
def test_a_few_samples_do_no_worse_than_none(samples):
    without, model = trained(), trained()
    prunekit.prune(without, X[:1], keep=0.25)
    prunekit.prune(model, X[:1], keep=0.25, data=[X[torch.randperm(2000)[:samples]]])
    assert accuracy(model) >= accuracy(without) - 0.005


class Doubled(nn.Module):
    """A parametrization without a `right_inverse`."""

    def forward(self, weight):
        return 2 * weight.tanh()


FORMS = {
    "weight norm": parametrizations.weight_norm,
    "weight norm over all": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "weight norm as a hook": old_weight_norm,
    "no inverse": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
}


@pytest.mark.parametrize(("form", "kind"), [*((form, AutoPruner) for form in FORMS), ("weight norm", LassoPruner)])
def test_computed_weights_are_refitted_as_plain_ones_are(form, kind):
    plain, model = trained(), trained()
    for layer in model[::2]:
        if form == "no inverse":
            layer.weight.data = (layer.weight.data / 2).atanh()
        FORMS[form](layer)
    keys, errors = list(model.state_dict()), []
    for each in (plain, model):
        kind(each, X[:1], keep=0.25).prune(X[:512].split(64), progress=False)
        errors.append((each(X[2000:]) - trained()(X[2000:])).norm())
    assert list(model.state_dict()) == keys
    assert errors[1] < 1.2 * errors[0]
    assert accuracy(model) > 0.99


def test_a_masked_weight_is_refitted_within_its_mask():
    model = trained()
    masking.random_unstructured(model[4], "weight", 0.3)
    expected = model(X[2000:]).detach()
    AutoPruner(model, X[:1], keep=0.25).prune(X[:512].split(64), progress=False)
    assert (model(X[2000:]) - expected).norm() < 0.1 * expected.norm()
    assert 0.2 < (model[4].weight == 0).float().mean() < 0.4


def test_samples_are_held_out_from_across_batches_that_are_sorted_by_class():
    x = torch.cat([X[:510][Y[:510].argsort(stable=True)], Y[:510].sort().values[:, None]], 1)
    with Calibration(nn.Linear(33, 2), map(Program.of, x.split(51))) as calibration:
        rest, held_out = calibration.split(64)
        classes = torch.cat([batch.program().tensors()[0][:, -1] for batch in held_out])
    assert (rest.samples, len(classes), len(classes.unique())) == (446, 64, 10)


@pytest.mark.parametrize("kind", ["samples", "pixels", "tokens", "pooled"])
@torch.no_grad()
def test_agreement_is_the_share_of_held_out_predictions_that_stay(kind):
    shapes = {"samples": (512, 8), "pixels": (64, 8, 3, 4), "tokens": (64, 7, 8), "pooled": (256, 8, 1, 2)}
    x = 3 * torch.randn(shapes[kind])
    layer, axis = (functools.partial(nn.Conv2d, kernel_size=1), 1) if x.ndim == 4 else (nn.Linear, -1)
    dense = nn.Sequential(layer(8, 64), nn.ReLU(), layer(64, 5))
    if kind == "pooled":
        dense += nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    pruner = AutoPruner(model := copy.deepcopy(dense), x[:1], keep=0.125)
    pruner.prune(x.split(32), progress=False)
    held_out = fitted_and_held_out(dense, x)[1]
    expected = (model(held_out).argmax(axis) == dense(held_out).argmax(axis)).float().mean()
    assert 0.2 < expected < 0.95
    assert pruner.agreement == pytest.approx(expected)


class Detector(nn.Sequential):
    """Each image has a sure object, whose class the network picks, and a doubtful one."""

    def forward(self, x):
        boxes, scores = torch.tensor([[0.0, 0, 9, 9], [20, 20, 30, 30]]), torch.tensor([0.9, 0.1])
        return [{"boxes": boxes, "labels": row.topk(2).indices, "scores": scores} for row in super().forward(x)]


@torch.no_grad()
def test_a_detector_s_agreement_counts_its_sure_objects():
    dense, x = Detector(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 5)), 3 * torch.randn(256, 8)
    pruner = AutoPruner(model := copy.deepcopy(dense), x[:1], keep=0.125)
    pruner.prune(x.split(32), progress=False)
    held_out = fitted_and_held_out(dense, x)[1]
    same = [
        ours["labels"][0] == theirs["labels"][0] for ours, theirs in zip(model(held_out), dense(held_out), strict=True)
    ]
    assert pruner.agreement == pytest.approx(sum(same) / 32)
    assert pruner.agreement < 1


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("has_head", [True, False])
def test_a_regression_or_a_backbone_has_no_agreement(has_head):
    model = nn.Sequential(
        Block(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), nn.Linear(16, 1) if has_head else nn.Identity()
    )
    pruner = AutoPruner(model, torch.zeros(1, 16), keep=0.6)
    pruner.prune([torch.randn(64, 16)], progress=False)
    assert pruner.agreement is None
    assert 0 < pruner.moved < 1


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = trained()[:4], nn.ModuleList([trained()[4], trained()[4]])

    def forward(self, x, head=None):
        x = self.body(x)
        return [each(x) for each in self.heads] if head is None else self.heads[head](x)


@torch.no_grad()
def test_a_head_that_only_late_batches_take_is_refitted():
    model = TwoHeads()
    batches = [(x, int(number >= 12)) for number, x in enumerate(X[:512].split(32))]
    AutoPruner(model, (X[:1], None), keep=0.25).prune(batches, progress=False)
    expected = trained()(X[2000:])
    assert all((found - expected).norm() < 0.15 * expected.norm() for found in model(X[2000:]))
