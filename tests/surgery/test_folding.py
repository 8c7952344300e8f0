"""A pruned model survives the last step of its library, and what is saved after that loads again."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune as masking
from torch.nn.utils.fusion import fuse_conv_bn_eval

import prunekit
from prunekit import Plan
from prunekit.surgery import regrow
from tests.oracles import randomized

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class TwoBranches(nn.Module):
    """`dim` is read by the forward pass, and equals both widths by chance."""

    def __init__(self, width):
        super().__init__()
        self.in_channels = self.out_channels = self.dim = width
        self.large = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.small, self.folded = nn.Conv2d(width, width, 1), None

    def forward(self, x):
        return (self.folded(x) if self.folded else self.large(x) + self.small(x)).relu() * 16 / self.dim

    def fold(self):
        large = fuse_conv_bn_eval(*self.large)
        self.folded = nn.Conv2d(self.in_channels, self.out_channels, 3, padding=1)
        weight = large.weight + F.pad(self.small.weight, [1] * 4)
        self.folded.load_state_dict({"weight": weight, "bias": large.bias + self.small.bias})
        del self.large, self.small
        return self.dim


def branched():
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), TwoBranches(16), nn.Conv2d(16, 2, 1)).eval()


def folded(model):
    model[2].fold()
    return model


def assert_saves_and_loads(model, build):
    prunekit.export(model, X, "model.safetensors")
    torch.save(model.state_dict(), "bare.pt")
    for file in ("model.safetensors", "bare.pt"):
        torch.testing.assert_close(prunekit.load_pruned(build(), file).eval()(X), model(X))


def test_widths_that_only_folding_reads_follow_the_cut_and_the_folded_model_loads():
    model = randomized(branched()).eval()
    analysis = prunekit.trace(model, X)
    first, second = (group.first for group in analysis.groups if not group.frozen_because)
    analysis.remove(model, [first, first + 1, first + 2, second])
    assert (model[2].in_channels, model[2].out_channels, model[2].dim) == (13, 15, 16)
    assert_saves_and_loads(model, branched)
    regrow(dense := copy.deepcopy(model))
    assert (dense[2].in_channels, dense[2].out_channels, Plan.of(model).from_dense) == (16, 16, True)

    expected = model(X)
    torch.testing.assert_close(folded(model)(X), expected, rtol=1e-4, atol=1e-4)
    assert_saves_and_loads(model, lambda: folded(branched()))
    prunekit.prune(model, X, round_to=1)
    assert_saves_and_loads(model, lambda: folded(branched()))


def test_a_wrapper_or_a_mask_that_comes_after_the_cut_leaves_the_plan_whole():
    model = branched()
    plan = prunekit.prune(model, X, round_to=1)
    masking.l1_unstructured(model[0], "weight", 0.2)
    model[2] = torch.compile(model[2])
    assert Plan.of(model, plan.input_shapes) == plan


TIMM = {
    "mobileone_s0": {},
    "fastvit_t8": {"layers": (1, 1, 1, 1)},
    "repvgg_a0": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM)
def test_timm_folds_a_pruned_model(name):
    timm = pytest.importorskip("timm")

    def build():
        return timm.create_model(name, num_classes=5, **TIMM[name]).eval()

    model = build()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    prunekit.prune(model, X, keep=0.5)
    with torch.no_grad():
        model.train()(torch.randn(32, 3, 32, 32))  # with fresh statistics, the input fades away before the head
    expected = model.eval()(X)
    assert (expected[0] - expected[1]).abs().max() > 1e-2
    model = timm.utils.reparameterize_model(model)
    torch.testing.assert_close(model(X), expected, rtol=1e-2, atol=1e-3)
    assert_saves_and_loads(model, lambda: timm.utils.reparameterize_model(build()))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_gives_a_pruned_model_a_new_head(name):
    model, x = pytest.importorskip("timm").create_model(name).eval(), torch.randn(1, 3, 160, 160)
    dense = model.num_features
    prunekit.prune(model, x, keep=0.4)
    model.reset_classifier(7)
    assert model.get_classifier().in_features < dense
    assert model(x).shape == (1, 7)
