import copy

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import IterableDataset
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import prunekit
from prunekit import GroupFisherPruningCallback, PrunekitError, PrunekitWarning
from tests.modules import Classifier, Residual, Steps, StopAt, dataset, fit, loader
from tests.oracles import assert_equals_twin, leftovers, randomized, torch_macs

X, Y = dataset(8).tensors


def pruner(**options):
    return GroupFisherPruningCallback(**{"interval": 2, "end_step": 6, "round_to": 1, **options})


def share(module):
    return torch_macs(module.net, X) / torch_macs(Residual(), X)


class Detector(pl.LightningModule):
    def __init__(self):
        super().__init__()
        options = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **options)
        self.net = RetinaNet(backbone, 3, min_size=64, max_size=64)

    def training_step(self, batch, batch_idx):
        losses = self.net(*batch)
        self.log_dict(losses, batch_size=2)
        return sum(losses.values())

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1e-4)


def test_stock_retinanet_is_halved_and_reloads_exactly():
    images = [torch.rand(3, 64, 64) for _ in range(2)]
    targets = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}] * 2
    module, fresh = Detector(), Detector()
    run = fit(module, GroupFisherPruningCallback(interval=1), data=[(images, targets)] * 6, max_epochs=1)
    assert 0.47 <= torch_macs(module.net, images[:1]) / torch_macs(fresh.net, images[:1]) <= 0.5
    run.save_checkpoint("pruned.ckpt")
    prunekit.load_pruned(fresh, "pruned.ckpt")
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert str(fresh) == str(module)


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_fit_leaves_the_twin_and_no_trace_of_itself(package):
    module = type("Module", (Steps, package.LightningModule), {})(randomized(Residual(norm=False)), lr=0)
    dense, callback = copy.deepcopy(module), pruner()
    fit(module, callback, val=loader(), max_steps=8, package=package)
    assert 0.47 <= share(module) <= 0.5
    assert [step for step, _ in callback.history] == [2, 4, 6]
    assert callback.plan.input_shapes == [[1, 3, 6, 6]]
    assert list(module.state_dict()) == list(dense.state_dict())
    assert_equals_twin(module.net, dense.net, prunekit.Plan.of(module.net), X)
    assert not leftovers(module)


def test_default_schedule_takes_a_third_of_the_run_and_shows_progress():
    callback, logger = pruner(end_step=None, interval=3), CSVLogger(".")
    run = fit(Classifier(), callback, max_steps=24, logger=logger)
    assert [step for step, _ in callback.history] == [3, 6, 8]
    assert run.progress_bar_metrics["flops_kept"] == callback.history[-1][1]
    assert "pruning/flops_kept" in logger.experiment.metrics_keys


def test_training_step_runs_once_a_batch_and_sees_the_same_random_numbers():
    draws = []

    class Drawing(Classifier):
        def training_step(self, batch, batch_idx):
            draws.append(float(torch.rand(())))
            return super().training_step(batch, batch_idx)

    for callbacks in ([], [pruner()]):
        torch.manual_seed(0)
        fit(Drawing(), *callbacks, max_steps=8)
    assert draws[:8] == draws[8:]


def test_chained_calls_are_followed_and_rehearsed():
    class Chain(Classifier):
        def training_step(self, batch, batch_idx):
            first, second, last = self.net
            return F.cross_entropy(last(second(F.relu(first(batch[0]))).view(-1, 32)), batch[1])

    module = Chain(nn.ModuleList([nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 3), nn.Linear(32, 4)]))
    callback = pruner()
    fit(module, callback, max_steps=8)
    assert (module.net[0].out_channels < 17, module.net[1].out_channels) == (True, 8)
    assert "rehearsal" in callback.analysis.groups[1].frozen_because


def test_example_input_sets_the_size_at_which_cost_is_measured():
    callback = pruner(example_input=torch.zeros(2, 3, 10, 10))
    fit(Classifier(), callback, max_steps=6)
    assert callback.plan.input_shapes == [[1, 3, 10, 10]]


def test_snapshots_are_written_on_crossing_and_the_run_stops_at_the_target():
    run = fit(Classifier(), pruner(snapshots=(0.75, 0.5), stop_at_target=True), max_steps=50)
    assert run.global_step == 6
    shares = [share(prunekit.load_pruned(Classifier(), f"pruned-{percent}.ckpt")) for percent in (75, 50)]
    assert shares[1] <= 0.5 < shares[0] <= 0.75


def test_papers_schedule_ends_on_rounded_widths():
    callback = pruner(interval=1, channels_per_event=1, round_to=8, keep=0.7, stop_at_target=True)
    fit(Classifier(), callback, max_steps=80)
    assert len(callback.history) >= 5
    assert all(len(kept) % 8 == 0 for axes in callback.plan.kept.values() for kept in axes.values())


class Branchy(Residual):
    def __init__(self):
        super().__init__(norm=False)
        self.rare, self.silent = (nn.Sequential(nn.Conv2d(3, 10, 1), nn.Conv2d(10, 3, 1)) for _ in range(2))
        self.late = nn.Conv2d(24, 24, 1)
        self.step = 0

    def forward(self, x):
        with torch.no_grad():
            x = x + self.silent(x)
        if self.step % 2:
            x = x + self.rare(x)
        x = F.relu(self.stem(x))
        inner = self.late(self.a(x)) if self.step == 7 else self.a(x)
        return self.fc(F.relu(self.top(x + self.b(inner))).mean((2, 3)))


def test_skipped_and_gradient_free_branches_are_not_taken_for_worthless():
    module = Classifier(Branchy())
    module.on_train_batch_start = lambda *_: setattr(module.net, "step", module.global_step)
    fit(module, callback := pruner(), max_steps=10)
    assert callback.done
    assert (module.net.silent[0].out_channels, module.net.a[0].out_channels) == (10, 24)


class Poisoned(Classifier):
    """Its gradients are NaN on some steps, and it skips their updates."""

    def __init__(self, bad):
        super().__init__(Residual(norm=False), lr=0)
        self.bad = bad

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (float("nan") if self.global_step in self.bad else 1)

    def on_after_backward(self):
        self.zero_grad()


def test_nan_batch_is_left_out_and_counted():
    poisoned, clean = Poisoned([1]), Poisoned([])
    clean.load_state_dict(poisoned.state_dict())
    fit(clean, pruner(interval=4, end_step=4), data=[(X, Y)] * 4, max_epochs=1)
    with pytest.warns(PrunekitWarning, match="1 batch"):
        fit(poisoned, pruner(interval=4, end_step=4), data=[(X, Y)] * 4, max_epochs=1)
    assert prunekit.Plan.of(poisoned).kept == prunekit.Plan.of(clean).kept != {}


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_many_nan_batches_in_a_row_stop_the_run():
    with pytest.raises(PrunekitError, match="10 batches in a row"):
        fit(Poisoned(range(99)), pruner(), max_steps=30)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader())


@pytest.mark.parametrize(
    ("options", "run", "message"),
    [
        ({"keep": 0.001}, {}, "cannot be reached: the smallest model has"),
        ({"exclude": ["net"]}, {}, "nothing is prunable"),
        ({"exclude": ["net.stme*"]}, {}, "matches no module.*net.stem"),
        ({"end_step": 100}, {}, "has 8 optimizer steps.*needs 100"),
        ({"end_step": None, "interval": 10}, {}, "has 8 optimizer steps.*needs 10"),
        ({"channels_per_event": 1}, {}, r"reaches \d+% at best"),
        ({"end_step": None}, {"data": Stream(), "max_steps": -1, "max_epochs": 2}, "Give end_step"),
    ],
)
def test_bad_set_up_fails_by_the_first_step_with_the_model_untouched(options, run, message):
    module = Classifier()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(PrunekitError, match=message):
        fit(module, pruner(**options), **{"max_steps": 8, **run})
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not leftovers(module)


@pytest.mark.parametrize(
    "options", [{"keep": 50}, {"keep": 0}, {"normalize": "memory"}, {"interval": 0}, {"snapshots": [0.2]}]
)
def test_bad_option_fails_in_the_constructor(options):
    with pytest.raises(PrunekitError, match=next(iter(options)).rstrip("s")):
        GroupFisherPruningCallback(**options)


def test_iterable_data_with_an_end_step():
    module = Classifier()
    fit(module, pruner(), data=Stream(), max_epochs=2)
    assert share(module) <= 0.5


def test_stopped_run_keeps_what_was_pruned_and_warns():
    module = Classifier()
    with pytest.warns(PrunekitWarning, match="before the budget was met"):
        fit(module, pruner(), StopAt(3), max_steps=8)
    assert 0.5 < share(module) < 0.85


@pytest.mark.parametrize("step", [0, 3])
def test_exception_leaves_no_hook_or_wrapper(step):
    class Failing(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return 1 / 0 if self.global_step == step else loss

    module = Failing()
    with pytest.raises(ZeroDivisionError):
        fit(module, pruner(), max_steps=8)
    assert not leftovers(module)
    assert torch._dynamo.eval_frame._stance.stance == "default"
