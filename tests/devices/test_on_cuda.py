"""Each part of the package on a GPU, against the zeroed twin or the same run on the CPU."""

import copy
import timeit
from contextlib import ExitStack

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import prunekit
from prunekit.utils.isolation import exact_float32
from tests.devices import cuda
from tests.graph.attention_models import Fused, Stock, Transformer
from tests.modules import Classifier, Residual, dataset, fit, loader
from tests.oracles import torch_macs, zeroed_twin

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::prunekit.PrunekitWarning")]

X = dataset(64).tensors[0]
BATCH, SIDE = 64, 96  # enough work that a GPU's time is not that of launching its kernels


def on_gpu(value):
    return (copy.deepcopy(value) if isinstance(value, nn.Module) else value).to(cuda.DEVICE)


def frozen(model, example):
    return [group.name for group in prunekit.trace(model, example).groups if group.frozen_because]


def is_on_gpu(model):
    return {tensor.device for tensor in model.state_dict().values()} == {cuda.DEVICE}


@pytest.mark.parametrize("attention", [Fused, Stock])
def test_heads_are_counted_and_pruned_as_on_the_cpu_and_equal_the_twin(attention):
    dense, images = Transformer(attention).eval(), torch.randn(4, 3, 12, 20)
    net, on_cpu = on_gpu(dense), copy.deepcopy(dense)
    assert prunekit.count(net, images).flops == prunekit.count(dense, images).flops
    plan = prunekit.prune(net, on_gpu(images), keep=0.5, exclude=["embed"])
    assert plan.kept == prunekit.prune(on_cpu, images, keep=0.5, exclude=["embed"]).kept
    assert any("attn" in key for key in plan.kept)
    assert is_on_gpu(net)
    with exact_float32():
        torch.testing.assert_close(net(on_gpu(images)).cpu(), zeroed_twin(dense, plan)(images), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("network", [Residual, Transformer])
def test_auto_pruner_refits_as_well_as_on_the_cpu(network):
    dense, images = network().eval(), torch.randn(128, 3, 12, 20)
    errors = []
    for net in (on_gpu(dense), copy.deepcopy(dense)):
        prunekit.prune(net, images[:1], keep=0.5, round_to=4, data=images.split(32))
        errors.append(float((copy.deepcopy(net).cpu()(images) - dense(images)).detach().norm()))
        assert is_on_gpu(net) == (len(errors) == 1)
        assert prunekit.count(net, images).flops <= 0.5 * prunekit.count(dense, images).flops
    assert errors[0] <= 1.25 * errors[1]


def test_latency_is_measured_on_the_gpu_and_the_budget_holds_by_another_timer(monkeypatch, tmp_path):
    def seconds(net):
        with torch.no_grad():
            return min(timeit.repeat(lambda: net(images).sum().item(), number=3, repeat=10))

    monkeypatch.setenv("PRUNEKIT_CACHE", str(tmp_path))
    dense, images = on_gpu(Residual(width=512).eval()), on_gpu(torch.randn(BATCH, 3, SIDE, SIDE))
    prunekit.prune(pruned := copy.deepcopy(dense), images, keep=0.5, resource=prunekit.Latency(batch_size=BATCH))
    assert is_on_gpu(pruned)
    assert 0.35 <= seconds(pruned) / seconds(dense) <= 0.65


def test_tf32_freezes_no_group_of_a_wide_model():
    net = on_gpu(Residual(width=256))
    torch.set_float32_matmul_precision("high")
    try:
        assert frozen(net, X) == ["fc"]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("index", [0, 1])
def test_model_that_samples_on_either_card_is_prunable(index):
    class Noisy(Residual):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    backend = torch.get_device_module(cuda.DEVICE)
    if index >= backend.device_count():
        pytest.skip("needs a second card")
    net = Noisy().to(torch.device(cuda.DEVICE.type, index))
    before = backend.get_rng_state(index)
    assert frozen(net, X) == ["fc"]
    assert torch.equal(backend.get_rng_state(index), before)


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.fc = nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 2)

    def forward(self, x, lengths):
        return self.fc(self.second(self.first(pack_padded_sequence(x, lengths, batch_first=True).data).relu()).relu())


@pytest.mark.parametrize("is_moved", [True, False])
def test_lengths_reach_the_model_on_the_cpu(is_moved):
    net, x, lengths = on_gpu(Packs()), torch.randn(3, 5, 4), torch.tensor([5, 4, 2])
    plan = prunekit.prune(net, (on_gpu(x) if is_moved else x, lengths), keep=0.5)
    assert "second.weight" in plan.kept
    assert net(on_gpu(x), lengths).shape == (11, 2)


class Averaged(Classifier):
    def __init__(self):
        super().__init__()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(parameter, 0.5)


class ListsSyncs(pl.Callback):
    """From the start of each of these steps to the start of the next, so that every callback's hooks fall between."""

    def __init__(self, steps):
        self.steps, self.found, self.watching = steps, [], ExitStack()

    def on_train_batch_start(self, trainer, *_):
        self.watching.close()
        if trainer.global_step in self.steps:
            self.found.append(self.watching.enter_context(cuda.host_syncs()))

    def teardown(self, *_, **__):
        self.watching.close()


PRUNERS = {
    "auto": lambda: prunekit.AutoPruningCallback(samples=32, round_to=1),
    "fisher": lambda: prunekit.GroupFisherPruningCallback(interval=8, end_step=16, round_to=1),
    "lasso": lambda: prunekit.LassoPruningCallback(keep=0.5, samples=32, round_to=1),
}


@pytest.mark.parametrize("name", PRUNERS)
def test_fit_with_distillation_a_report_and_an_average_waits_for_the_device_only_at_events(name):
    module, syncs = Averaged(), ListsSyncs([4, 5, 12, 13, 20, 21])
    callbacks = PRUNERS[name](), prunekit.DistillationCallback(), prunekit.FLOPsReportCallback(latency=True)
    fit(module, syncs, *callbacks, data=loader(4, 96), val=loader(), max_epochs=1, **cuda.trainer_options())
    assert syncs.found == [[]] * 6
    assert torch_macs(module.ema.cpu(), X) == torch_macs(module.net.cpu(), X) <= 0.5 * torch_macs(Residual(), X)
