"""Precision, accumulation, compilation, optimizers, and the other callbacks."""

import copy
import gc

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning import callbacks as lightning_callbacks
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import FSDPStrategy
from torch import optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import prunekit
from prunekit import GroupFisherPruningCallback, PrunekitError
from tests.modules import Classifier, Residual, StopAt, dataset, fit, loader
from tests.oracles import leftovers, torch_macs

X, Y = dataset(8).tensors


def pruner(**options):
    return GroupFisherPruningCallback(**{"interval": 2, "end_step": 6, "round_to": 1, **options})


def share(module):
    return torch_macs(module.net.float(), X) / torch_macs(Residual(), X)


def net():
    torch.manual_seed(0)
    return Residual(norm=False)


def scores(module, steps=4, **options):
    """The sums over the same four batches, with the weights held still."""
    callback = pruner(interval=50, end_step=50)
    with pytest.warns(prunekit.PrunekitWarning, match="before the budget"):
        fit(module, callback, StopAt(steps), max_steps=50, **options)
    return callback.pruner.selection.scores.sums


def assert_plain_scores(actual, tolerance=1e-4):
    expected = scores(Classifier(net(), lr=0))
    assert actual.dtype == torch.float32
    assert (actual - expected).norm() <= tolerance * expected.norm()


def fp16(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


class Checkpointed(Classifier):
    reentrant = False

    def training_step(self, batch, batch_idx):
        images = batch[0].clone().requires_grad_()
        return F.cross_entropy(checkpoint(self.net, images, use_reentrant=self.reentrant), batch[1])


class Reentrant(Checkpointed):
    reentrant = True


class Manual(Classifier):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.run_backward(super().training_step(batch, batch_idx))
        for optimizer in self.trainer.strategy._lightning_optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def run_backward(self, loss):
        self.manual_backward(loss)


def compiled_net():
    return Classifier(torch.compile(net(), backend="eager"), lr=0)


LOOPS = {
    "accumulation": lambda: scores(Classifier(net(), lr=0), steps=1, accumulate_grad_batches=4),
    "clipping": lambda: scores(Classifier(net(), lr=0), gradient_clip_val=1e-3),
    "checkpointing": lambda: scores(Checkpointed(net(), lr=0)),
    "reentrant checkpointing": lambda: scores(Reentrant(net(), lr=0)),
    "compiled network": lambda: scores(compiled_net()),
    "compiled module": lambda: scores(torch.compile(Classifier(net(), lr=0), backend="eager")),
    "manual optimization": lambda: scores(Manual(net(), lr=0)),
    "float64": lambda: scores(Classifier(net(), lr=0), precision="64-true"),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_scores_equal_the_plain_ones(loop):
    assert_plain_scores(LOOPS[loop]())


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "fp16"])
def test_scores_in_half_precision_equal_the_plain_ones_within_rounding(precision):
    options = {"plugins": fp16(1024)} if precision == "fp16" else {"precision": precision}
    assert_plain_scores(scores(Classifier(net(), lr=0), **options), tolerance=0.05)


def test_steps_that_the_scaler_skips_are_left_out():
    module = Classifier(net())
    with pytest.warns(prunekit.PrunekitWarning, match="left out"):
        fit(module, pruner(end_step=12), max_steps=14, plugins=fp16(2.0**24))
    assert share(module) <= 0.5


def test_compiled_network_is_pruned_trains_on_and_loads_into_a_plain_one():
    module = compiled_net()
    fit(module, pruner(), max_steps=9).save_checkpoint("last.ckpt")
    plain = prunekit.load_pruned(Classifier(net()), "last.ckpt")
    assert share(plain) <= 0.5
    torch.testing.assert_close(plain.net(X), module.net(X))


def two_groups(module):
    first = list(module.net.stem.parameters())
    rest = [p for p in module.parameters() if all(p is not q for q in first)]
    return optim.AdamW([{"params": first, "lr": 1e-4}, {"params": rest}], lr=1e-2)


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(m.parameters(), lr=0.05, momentum=0.9),
    "fused adamw": lambda m: optim.AdamW(m.parameters(), fused=True, amsgrad=True),
    "adafactor": lambda m: optim.Adafactor(m.parameters()),
    "two groups": two_groups,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_is_sliced_and_every_parameter_keeps_learning(name):
    module, callback, seen = Classifier(net(), OPTIMIZERS[name]), pruner(end_step=2), {}

    def remember(label):
        def look(trainer, *_):
            if trainer.global_step == 2:
                state = trainer.optimizers[0].state[module.net.fc.weight]
                seen[label] = copy.deepcopy((state, module.state_dict()))

        return lightning_callbacks.LambdaCallback(on_train_batch_end=look)

    fit(module, remember("before"), callback, remember("after"), max_steps=4)
    kept = callback.plan.kept["net.fc.weight"][1]
    for key, value in seen["before"][0].items():
        assert torch.equal(seen["after"][0][key], value[:, kept] if value.shape[-1:] == (32,) else value)
    assert not any(map(torch.equal, seen["after"][1].values(), module.state_dict().values()))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 6)], [3]),
    ],
)
def test_schedulers_carry_on(schedule):
    def configure(module):
        optimizer = two_groups(module)
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    plain, pruned = (fit(Classifier(net(), configure), *extra, max_steps=9) for extra in ([], [pruner()]))
    assert [g["lr"] for g in pruned.optimizers[0].param_groups] == [g["lr"] for g in plain.optimizers[0].param_groups]


def test_channels_last_weights_stay_channels_last():
    module = Classifier(net().to(memory_format=torch.channels_last))
    fit(module, pruner(round_to=8), max_steps=8)
    assert module.net.top[0].weight.numel() < 32 * 16 * 9
    assert module.net.top[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_two_optimizers_with_one_backward_match_one_optimizer():
    def two(module):
        parameters = list(module.parameters())
        return [optim.SGD(part, lr=0.05, momentum=0.9) for part in (parameters[:3], parameters[3:])]

    one, several = Classifier(net()), Manual(net(), two)
    fit(one, pruner(), max_steps=8)
    fit(several, pruner(interval=4, end_step=12), max_steps=16)  # each optimizer's step counts
    torch.testing.assert_close(several.state_dict(), one.state_dict())


def test_the_default_end_of_pruning_is_a_third_of_all_optimizers_steps():
    def two(module):
        return [optim.SGD(part.parameters(), lr=0.05) for part in (module.net.stem, module.net.fc)]

    callback = pruner(end_step=None)
    run = fit(Manual(net(), two), callback, max_epochs=3)
    assert (callback.history[-1][0], run.global_step) == (8, 24)


class TwoBackwards(Manual):
    def run_backward(self, loss):
        self.manual_backward(loss, retain_graph=True)
        self.manual_backward(loss)


class OwnBackward(Manual):
    def run_backward(self, loss):
        loss.backward()


class Sharded(FSDPStrategy):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (TwoBackwards(), "more than one backward"),
        (OwnBackward(), "manual_backward"),
        (Classifier(optimizer=lambda m: optim.LBFGS(m.parameters())), "LBFGS"),
    ],
)
def test_loops_that_cannot_be_right_are_refused(module, message):
    with pytest.raises(PrunekitError, match=message):
        fit(module, pruner(), max_steps=8)
    assert share(module) == 1
    assert not leftovers(module)


def test_sharded_strategy_is_refused_in_setup():
    trainer = type("Trainer", (), {"strategy": Sharded(), "callbacks": [], "global_step": 0})()
    with pytest.raises(PrunekitError, match="shards"):
        pruner().setup(trainer, Classifier(), "fit")


class WorseWhenSmaller(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", -float(sum(parameter.numel() for parameter in self.parameters())))


def test_best_checkpoint_meets_the_budget_and_early_stopping_waits(tmp_path):
    saver = lightning_callbacks.ModelCheckpoint(tmp_path, monitor="val_loss", save_weights_only=True)
    stopper = lightning_callbacks.EarlyStopping("val_loss", patience=1)
    run = fit(WorseWhenSmaller(), saver, stopper, pruner(start_step=8, end_step=18), val=loader(), max_epochs=10)
    assert run.current_epoch == 6  # the budget is met in the fifth epoch, and the sixth is no better
    assert share(prunekit.load_pruned(Classifier(), saver.best_model_path)) <= 0.5
    assert [str(path) for path in tmp_path.glob("*.ckpt")] == [saver.best_model_path]


def test_weight_average_is_the_average_of_the_kept_weights():
    module, callback, seen = Classifier(net()), pruner(), []

    def remember(*_):
        columns = callback.plan.kept.get("net.fc.weight", {}).get(1, range(32))
        seen.append(dict(zip(columns, module.net.fc.weight.detach().T.clone(), strict=True)))

    watcher = lightning_callbacks.LambdaCallback(on_train_batch_end=remember)
    fit(module, callback, lightning_callbacks.WeightAveraging(), watcher, max_steps=8)
    expected = [torch.stack([step[column] for step in seen]).mean(0) for column in seen[-1]]
    torch.testing.assert_close(module.net.fc.weight.T, torch.stack(expected))
    assert len(expected) < 32


@pytest.mark.parametrize("norm", [False, True])
def test_swa_ends_on_a_pruned_average(norm):
    module, ends, starts = Classifier(Residual(norm=norm)), [], []
    watcher = lightning_callbacks.LambdaCallback(
        on_train_epoch_start=lambda *_: ends.append(module.net.fc.bias.detach().clone())
    )
    swa = lightning_callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)
    # With BatchNorm one more epoch follows, which starts from the average.
    last = lightning_callbacks.LambdaCallback(
        on_train_epoch_start=lambda *_: starts.append(module.net.fc.bias.detach().clone())
    )
    fit(module, watcher, swa, last, pruner(), max_epochs=4)
    assert share(module) <= 0.5
    torch.testing.assert_close(starts[4] if norm else module.net.fc.bias, torch.stack(ends[:4]).mean(0))


def test_a_buffer_that_is_replaced_in_each_step_is_no_new_wiring():
    class Centred(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(32, 1, 1))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 2, 3))[:, None, None]
            return x - self.mean

    module = Classifier(net())
    module.net.top.append(Centred())
    fit(module, pruner(keep=0.2), max_epochs=3)
    assert len(module.net.top[-1].mean) == module.net.fc.in_features < 32


def test_backbone_is_pruned_while_frozen_and_learns_once_released():
    module = Classifier(net(), lambda m: optim.SGD([p for p in m.parameters() if p.requires_grad], lr=0.05))
    module.backbone = module.net.stem
    dense, callback, seen = module.backbone[0].weight.detach().clone(), pruner(keep=0.2), []
    watcher = lightning_callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: seen.append(module.backbone[0].weight.detach().clone())
    )
    fit(module, lightning_callbacks.BackboneFinetuning(2), callback, watcher, max_epochs=3)
    assert torch.equal(seen[1], dense[callback.plan.kept["net.stem.0.weight"][0]])
    assert not torch.equal(seen[2], seen[1])


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_steps_and_a_hundred_events():
    held = []

    class Census(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step % 200 == 5:
                gc.collect()
                tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
                held.append((len(tensors), sum(tensor.numel() for tensor in tensors)))

    callback = pruner(keep=0.3, interval=10, end_step=1000, normalize="flops")
    wide = torch.nn.Sequential(
        torch.nn.Conv2d(3, 512, 3, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(2048, 4)
    )
    fit(Classifier(wide, lr=1e-3), callback, Census(), max_steps=1010)
    assert len(callback.history) == 100
    assert held[-1][0] <= held[0][0] + 10
    assert max(size for _, size in held) <= held[0][1] * 1.01
