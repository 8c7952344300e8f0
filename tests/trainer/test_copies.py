"""Moving averages and teachers that the user's own code keeps."""

import copy

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import prunekit
from prunekit.utils.nested import tensors_in
from tests.modules import Classifier, Residual, StopAt, dataset, fit, loader
from tests.oracles import leftovers, torch_macs

X, _ = dataset(8).tensors
PRUNERS = {
    "fisher": lambda: prunekit.GroupFisherPruningCallback(interval=2, end_step=4, round_to=1),
    "lasso": lambda: prunekit.LassoPruningCallback(keep=0.5, samples=16, round_to=1),
}


class Averaged(Classifier):
    """Updates its average after each batch, and validates it."""

    def __init__(self):
        super().__init__(Residual(norm=False))
        self.ema, self.biases = copy.deepcopy(self.net).requires_grad_(False), []
        self.biases.append(self.net.fc.bias.detach().clone())

    def update(self):
        self.blend()
        self.biases.append(self.net.fc.bias.detach().clone())

    @torch.no_grad()
    def blend(self):
        for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(parameter, 0.5)

    def on_train_batch_end(self, *_):
        self.update()

    def forward(self, x):
        return self.ema(x)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


class MeanTeacher(Averaged):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        with torch.no_grad():
            target = self.ema(batch[0].flip(3))
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, target)


class InsideTheStep(MeanTeacher):
    def blend(self):
        for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.data = average.data * 0.5 + parameter.data * 0.5

    def training_step(self, batch, batch_idx):
        self.update()
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        pass


class EachEpoch(MeanTeacher):
    """Its first update comes after the last cut, and holds the old tensors by then."""

    def blend(self):
        averages = self.ema.state_dict()
        for key, value in self.net.state_dict().items():
            averages[key].lerp_(value, 0.5)

    def on_train_batch_end(self, *_):
        pass

    def on_train_epoch_end(self):
        self.update()


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.parametrize("kind", [Averaged, MeanTeacher, InsideTheStep, EachEpoch])
def test_hand_written_average_shrinks_with_its_network_and_reloads(kind, pruner):
    module = kind()
    fit(module, PRUNERS[pruner](), val=loader(samples=8), max_epochs=2).save_checkpoint("last.ckpt")
    assert 0.47 <= torch_macs(module.net, X) / torch_macs(Residual(), X) <= 0.5
    assert prunekit.Plan.of(module.ema).kept == prunekit.Plan.of(module.net).kept
    assert not leftovers(module)
    torch.testing.assert_close(prunekit.load_pruned(kind(), "last.ckpt")(X), module(X))
    if pruner == "fisher":
        expected = module.biases[0]
        for bias in module.biases[1:]:
            expected = (expected + bias) / 2
        torch.testing.assert_close(module.ema.fc.bias, expected)


def test_average_of_a_still_network_stays_equal_to_it_through_a_refit_and_a_resume():
    def still():
        module = MeanTeacher()
        module.lr = 0
        return module

    def pruner():
        return prunekit.GroupFisherPruningCallback(interval=3, end_step=6, round_to=1, repair=True)

    with pytest.warns(prunekit.PrunekitWarning, match="before the budget"):
        fit(still(), pruner(), StopAt(4), max_epochs=2).save_checkpoint("between.ckpt")
    fit(module := still(), pruner(), max_epochs=2, ckpt_path="between.ckpt")
    torch.testing.assert_close(module.ema.state_dict(), module.net.state_dict())


def test_frozen_teacher_of_the_same_architecture_stays_whole():
    class Taught(MeanTeacher):
        def blend(self):
            assert next(self.ema.parameters()).device == self.device

    module = Taught()
    dense = copy.deepcopy(module.ema.state_dict())
    fit(module, PRUNERS["fisher"](), max_epochs=2)
    assert torch_macs(module.net, X) <= 0.5 * torch_macs(Residual(), X)
    torch.testing.assert_close(module.ema.state_dict(), dense, atol=0, rtol=0)


class AveragingCallback(pl.Callback):
    def on_fit_start(self, trainer, module):
        self.average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        self.shadow = {name: parameter.detach().clone() for name, parameter in module.net.named_parameters()}
        self.shadows = [parameter.detach().clone() for parameter in module.parameters()]

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        self.average.update_parameters(module)
        for shadow, (name, parameter) in zip(self.shadows, module.net.named_parameters(), strict=True):
            shadow.lerp_(parameter, 0.5)
            self.shadow[name].lerp_(parameter, 0.5)


@pytest.mark.parametrize("pruner", PRUNERS)
def test_averages_that_a_callback_holds_follow_too(pruner):
    module, callback = Classifier(Residual(norm=False), lr=0), AveragingCallback()
    fit(module, PRUNERS[pruner](), callback, max_epochs=2)
    assert module.net.fc.in_features < 32
    for average in (callback.average.parameters(), callback.shadow.values(), callback.shadows):
        torch.testing.assert_close(list(average), list(module.parameters()))


def set_requires_grad(module, flag):
    for parameter in module.parameters():
        parameter.requires_grad_(flag)


LISTINGS = {
    "by one helper": lambda self: (set_requires_grad(self.net, True), set_requires_grad(self.ema, False)),
    "in one function": lambda self: [len(list(self.ema.parameters())), len(self.net.state_dict())],
}


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.parametrize("listing", LISTINGS)
def test_frozen_teacher_stays_whole_though_its_tensors_are_listed_beside_the_students(listing, pruner, tmp_path):
    module = type("Taught", (EachEpoch,), {"blend": LISTINGS[listing]})()
    dense = copy.deepcopy(module.ema.state_dict())
    fit(module, PRUNERS[pruner](), saver := ModelCheckpoint(tmp_path, save_top_k=-1), max_epochs=1)
    for each in (module, prunekit.load_pruned(Averaged(), saver.best_model_path)):
        torch.testing.assert_close(each.ema.state_dict(), dense, atol=0, rtol=0)
    assert not leftovers(module)


def test_update_may_be_handed_the_networks_tensors():
    class Handed(MeanTeacher):
        def blend(self):
            self.take(self.net.state_dict())

        def take(self, state):
            self.ema.load_state_dict(state)

    fit(module := Handed(), PRUNERS["lasso"](), max_steps=2)
    torch.testing.assert_close(module.ema.state_dict(), module.net.state_dict())


def test_masks_are_sliced_and_keep_their_values():
    module = Classifier(Residual(norm=False))
    module.importance = {name: torch.ones_like(parameter) for name, parameter in module.named_parameters()}
    fit(module, PRUNERS["lasso"](), max_steps=2)
    torch.testing.assert_close(module.importance, {n: torch.ones_like(p) for n, p in module.named_parameters()})


def test_features_that_the_average_returns_keep_their_width():
    class Embedding(Averaged):
        def predict_step(self, batch, batch_idx):
            return self.ema.stem(batch[0])

    fit(module := Embedding(), PRUNERS["lasso"](), max_steps=2)
    assert module.ema.stem(X).shape[1] == 16
    assert module.ema.fc.in_features < 32


BACKUPS = {
    "state_dict": lambda net: copy.deepcopy(net.state_dict()),
    "parameters": lambda net: copy.deepcopy(dict(net.named_parameters())),
    "list": lambda net: [parameter.detach().clone() for parameter in net.parameters()],
}


@pytest.mark.parametrize("pruner", PRUNERS)
@pytest.mark.parametrize("backup", BACKUPS)
def test_a_backup_that_is_only_read_is_untouched(backup, pruner):
    class Keeps(Classifier):
        def on_train_batch_end(self, *_):
            tensors = self.original.values() if isinstance(self.original, dict) else self.original
            self.log("norm", sum((2 * tensor).square().sum() for tensor in tensors))
            torch.save(self.original, "original.pt")

    module = Keeps()
    module.original, expected = BACKUPS[backup](module.net), BACKUPS[backup](module.net)
    fit(module, PRUNERS[pruner](), max_epochs=2)
    assert module.net.fc.in_features < 32
    for kept in (module.original, torch.load("original.pt")):
        torch.testing.assert_close(kept, expected, atol=0, rtol=0)
    assert {type(tensor) for tensor in tensors_in(module.original)} <= {torch.Tensor, torch.nn.Parameter}


def blend_anew(shadow, net):
    for key, value in net.state_dict().items():
        shadow[key] = 0.5 * shadow[key].to(value.device) + 0.5 * value


def blend_in_place(shadow, net):
    for key, value in net.state_dict().items():
        shadow[key].data.mul_(0.5).add_(value, alpha=0.5)


def blend_all(shadow, net):
    torch._foreach_lerp_(list(shadow.values()), list(net.state_dict().values()), 0.5)


@pytest.mark.parametrize("blend", [blend_anew, blend_in_place, blend_all])
def test_an_average_of_bare_tensors_starts_from_the_refit_however_late_its_first_update(blend):
    class Late(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if not self.global_step:
                self.refitted = [tensor.clone().numpy() for tensor in self.net.state_dict().values()]

        def on_train_end(self):
            blend(self.shadow, self.net)

    module = Late(Residual(norm=False))
    module.shadow = copy.deepcopy(module.net.state_dict())
    fit(module, PRUNERS["lasso"](), max_steps=3)
    ends = zip(module.refitted, module.net.state_dict().values(), strict=True)
    torch.testing.assert_close(list(module.shadow.values()), [(torch.tensor(then) + now) / 2 for then, now in ends])


class Stores(Averaged):
    """Keeps its average out of its state_dict."""

    def __init__(self):
        super().__init__()
        vars(self)["ema"] = self._modules.pop("ema")

    def forward(self, x):
        return self.net(x)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ema"] = self.ema.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.ema.load_state_dict(checkpoint["ema"])


class StoringCallback(AveragingCallback):
    def setup(self, trainer, module, stage):
        super().on_fit_start(trainer, module)

    def on_fit_start(self, trainer, module):
        pass

    def state_dict(self):
        return {"average": self.average.state_dict(), "shadow": self.shadow, "shadows": self.shadows}

    def load_state_dict(self, state):
        self.average.load_state_dict(state["average"])
        self.shadows = state["shadows"]
        for name, tensor in state["shadow"].items():
            self.shadow[name].copy_(tensor)


@pytest.mark.parametrize("pruner", PRUNERS)
def test_averages_that_the_users_hooks_store_resume_and_load(pruner):
    def run(*callbacks, **options):
        torch.manual_seed(0)
        module, callback = Stores(), StoringCallback()
        fit(module, PRUNERS[pruner](), callback, *callbacks, max_epochs=2, **options)
        return [module.state_dict(), module.ema.state_dict(), callback.state_dict()]

    whole = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
    torch.testing.assert_close(run(ckpt_path="epoch=0.ckpt"), whole)
    torch.testing.assert_close(prunekit.load_pruned(Stores, "epoch=1.ckpt").ema.state_dict(), whole[1])


def test_an_average_that_has_not_followed_yet_does_not_pass_for_the_cut_model():
    saver = ModelCheckpoint(".", monitor="val_loss", save_top_k=-1)
    fit(Averaged(), callback := PRUNERS["lasso"](), saver, val=loader(samples=8), max_epochs=1)
    assert (len(saver.best_k_models), callback.verdict.after_cut) == (1, {})
