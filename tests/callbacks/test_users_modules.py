"""LightningModules and networks as people really write them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import SumMetric

import prunekit
from prunekit.losses import KLDivergence
from tests.modules import Classifier, Residual, dataset, fit
from tests.oracles import leftovers, torch_macs

X, _ = dataset(8).tensors


def callbacks():
    return prunekit.GroupFisherPruningCallback(interval=2, end_step=4, round_to=1), prunekit.FLOPsReportCallback()


class WithTeacher(Classifier):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self.other(batch[0])
        return F.mse_loss(self.net(batch[0]), target)


class WithLossNetwork(Classifier):
    def training_step(self, batch, batch_idx):
        return self.other(self.net(batch[0])[:, :3, None, None].expand(-1, -1, 6, 6)).square().mean()


class TwoViews(Classifier):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), self.net(batch[0].flip(3)))


class Adversarial(Classifier):
    def training_step(self, batch, batch_idx):
        images = batch[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(self.net(images), batch[1]), images)
        return F.cross_entropy(self.net(batch[0] + 0.01 * gradient.sign()), batch[1])


class ReadsTheTrainer(Classifier):
    def forward(self, x):
        return self.net(x) * self.trainer.max_steps

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


@pytest.mark.parametrize("kind", [WithTeacher, WithLossNetwork, TwoViews, Adversarial, ReadsTheTrainer])
def test_budget_is_the_networks_and_a_helper_network_stays_whole(kind):
    module, (pruner, report) = kind(lr=0.01), callbacks()
    other = Residual(width=20).requires_grad_(False)
    module.other = other if kind in (WithTeacher, WithLossNetwork) else None
    fit(module, pruner, report, max_steps=5)
    assert 0.47 <= torch_macs(module.net, X) / torch_macs(Residual(), X) <= 0.5
    assert report.report.dense.macs == torch_macs(Residual(), X[:1])
    assert not prunekit.Plan.of(other).kept


def test_metric_counts_only_real_samples_and_keeps_no_hook():
    class Counting(Classifier):
        def forward(self, x):
            self.seen.update(float(len(x)))
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    module = Counting()
    module.seen = SumMetric()
    before = leftovers(module)
    distiller = prunekit.DistillationCallback([prunekit.Term("net.fc", "net.fc", KLDivergence())])
    fit(module, *callbacks(), distiller, max_steps=5)
    assert module.seen.compute() == 40
    assert leftovers(module) == before


def test_lazy_layers_are_pruned_once_the_first_step_has_sized_them():
    def build():
        return nn.Sequential(nn.LazyConv2d(32, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(4))

    fit(module := Classifier(build()), *callbacks(), max_steps=5)
    assert module.net[0].out_channels == 16
    with pytest.raises(prunekit.PrunekitError, match="lazy layers"):
        prunekit.prune(build(), X)


def test_convolution_subclass_that_changes_its_input():
    class WithCoordinates(nn.Conv2d):
        def forward(self, x):
            return super().forward(torch.cat([x, torch.ones_like(x[:, :1])], dim=1))

    net = nn.Sequential(nn.Conv2d(3, 32, 3), WithCoordinates(33, 4, 4), nn.Flatten())
    fit(Classifier(net, lr=0.01), *callbacks(), max_steps=5)
    assert net[1].in_channels == net[0].out_channels + 1 < 18


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 1)
        self.side, self.out, self.features = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 2, 1), {}
        self.a.register_forward_hook(lambda module, args, output: self.features.update(a=output))
        self.middle = lambda x: self.b(self.norm(x))

    def forward(self, x):
        return self.out(self.middle(self.a(x)) + self.side(self.features["a"]))


def test_hooks_and_lambdas_that_hold_the_model_follow_it_into_the_copy():
    model = Hooked()
    model(X)
    before = copy.deepcopy(model.state_dict())
    assert prunekit.count(model, X).macs == 36 * 16 * (3 + 16 + 16 + 2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    prunekit.prune(model, X, round_to=1)
    assert model.side.in_channels == model.a.out_channels < 16
    assert model(X).shape == (8, 2, 6, 6)


def test_batch_is_found_when_a_vector_comes_first():
    class Conditioned(Residual):
        def forward(self, times, x):
            return super().forward(x) * times[:, None]

    assert prunekit.count(Conditioned(), (torch.ones(8), X)).macs == torch_macs(Residual(), X[:1])


def test_groups_spared_for_one_budget_are_released_for_a_harder_one():
    def build():
        module = Classifier()
        module.unused = nn.Linear(24, 2)
        return module

    def pruner(keep):
        return prunekit.GroupFisherPruningCallback(keep=keep, interval=1, round_to=1)

    fit(first := build(), pruner(0.8), max_steps=4).save_checkpoint("mild.ckpt")
    with pytest.warns(prunekit.PrunekitWarning, match="never used"):
        fit(second := build(), pruner(0.03), max_steps=8, ckpt_path="mild.ckpt")
    assert second.net.a[0].out_channels < first.net.a[0].out_channels == 24


def test_network_whose_gradients_are_all_zero_is_cut_evenly_with_a_warning():
    module = Classifier(lr=0)
    nn.init.zeros_(module.net.fc.weight)
    with pytest.warns(prunekit.PrunekitWarning, match="every gradient was zero"):
        fit(module, callbacks()[0], max_steps=5)
    assert 0.6 < module.net.stem[0].out_channels / 16 < 0.8
    assert 0.6 < module.net.top[0].out_channels / 32 < 0.8
