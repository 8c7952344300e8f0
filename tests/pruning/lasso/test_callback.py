import copy
import random

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

import prunekit
from prunekit import LassoPruningCallback
from prunekit.errors import ConfigError, UnsupportedError
from tests.modules import Classifier, Residual, Steps, dataset, fit, loader
from tests.oracles import leftovers
from tests.pruning.lasso.support import assert_same_weights, pruned

IMAGES = dataset().tensors[0]


def lasso(**options):
    return LassoPruningCallback(**{"prune_ratio": 0.5, "round_to": 1, **options})


def assert_calibrated_on(images, kind=Classifier, callback=None, **options):
    """With a learning rate of 0, a fit must end with what the plain pruner makes of these images."""
    dense = Residual(norm=False)
    module = kind(copy.deepcopy(dense), lr=0)
    fit(module, callback or lasso(), **{"max_steps": 1, **options})
    assert_same_weights(module.net, pruned(dense, images)[0], 1e-4)
    assert not leftovers(module)
    return module


class Counting(Classifier):
    calls = 0

    def training_step(self, batch, batch_idx):
        type(self).calls += 1
        return super().training_step(batch, batch_idx)


def test_one_step_ends_pruned_and_the_step_runs_once():
    assert_calibrated_on(IMAGES, Counting)
    assert Counting.calls == 1


def test_samples_and_the_trainers_limit_bound_the_calibration():
    given = [[images, torch.zeros(len(images)).long()] for images in IMAGES.split(8)]
    assert_calibrated_on(IMAGES[:24], callback=lasso(samples=24), data=iter(given))
    assert_calibrated_on(IMAGES[:16], limit_train_batches=2)


class Flipping(Classifier):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.log("seen", float(self.trainer.global_step + self.current_epoch))
        return F.cross_entropy(self.net(batch[0].mul_(2).flip(3)), batch[1])


class Manual(Flipping):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = super().training_step(batch, batch_idx)
        self.manual_backward(loss / 2, retain_graph=True)
        self.manual_backward(loss / 2)
        optimizer.step()


@pytest.mark.parametrize("kind", [Flipping, Manual])
def test_a_step_that_transforms_the_batch_runs_on_a_copy(kind):
    assert assert_calibrated_on(2 * IMAGES.flip(3), kind).steps == 1


class Chained(Classifier):
    def training_step(self, batch, batch_idx):
        net = self.net
        x = net.stem(batch[0]).relu()
        x = net.top((x + net.b(net.a(x).relu())).relu()).relu()
        return F.cross_entropy(net.fc(F.adaptive_avg_pool2d(x, 1).view(len(x), -1)), batch[1])


def test_chained_calls_with_a_smaller_last_batch():
    assert_calibrated_on(IMAGES, Chained, data=loader(12))


class Hooked(Classifier):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["second"][0] + 1, batch["first"][1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 3, batch[1]


def test_combined_loaders_and_transfer_hooks():
    data = CombinedLoader({"first": loader(samples=16), "second": loader()}, "min_size")
    assert_calibrated_on(3 * (IMAGES[:16] + 1), Hooked, data=data)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield from dataset()


class Drained(IterableDataset):
    def __init__(self):
        self.source = iter(dataset())

    def __iter__(self):
        return self.source


class Cursor(IterableDataset):
    def __iter__(self):
        self.source = iter(dataset())
        return self

    def __next__(self):
        return next(self.source)


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def test_an_endless_stream_is_read_up_to_samples():
    assert_calibrated_on(IMAGES[:24], callback=lasso(samples=24), data=DataLoader(Stream(), batch_size=8))


@pytest.mark.parametrize("data", [lambda: iter(loader()), lambda: DataLoader(Drained(), batch_size=8)])
def test_one_shot_data_serves_both_calibration_and_training(data):
    assert assert_calibrated_on(IMAGES, data=data(), max_steps=-1, max_epochs=1).trainer.global_step == 4
    assert_calibrated_on(IMAGES, callback=lasso(calibration_data=iter(loader())), data=data())


class Diary(pl.Callback):
    def __init__(self):
        self.entries = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.entries.append((float(batch[0].sum()), float(torch.rand(())), random.random()))


LOADERS = {
    "shuffled": lambda: DataLoader(dataset(), 8, shuffle=True),
    "generator": lambda: DataLoader(dataset(), 8, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "persistent": lambda: Prefetcher(DataLoader(dataset(), 8, shuffle=True, num_workers=1, persistent_workers=True)),
    "cursor": lambda: DataLoader(Cursor(), 8),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_training_gets_the_batches_and_random_numbers_it_would_have(kind):
    def entries(*callbacks):
        torch.manual_seed(0)
        random.seed(0)
        diary = Diary()
        fit(Classifier(), diary, *callbacks, data=LOADERS[kind](), max_epochs=2)
        return diary.entries

    assert entries(lasso()) == entries()


def test_the_cut_follows_start_step_under_accumulation():
    callback = lasso(start_step=1)
    fit(Classifier(), callback, max_epochs=2, accumulate_grad_batches=3)
    assert [step for step, _ in callback.history] == [1]
    with pytest.raises(ConfigError, match="none would follow the cut"):
        fit(Classifier(), lasso(start_step=4), max_epochs=1)


def test_keep_of_one_changes_nothing():
    callback = lasso(prune_ratio=None, keep=1.0)
    fit(Classifier(), callback, max_steps=1)
    assert callback.done
    assert not callback.plan.kept


def test_a_step_that_takes_an_iterator_is_refused():
    class Fetching(Classifier):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    with pytest.raises(UnsupportedError, match="dataloader_iter"):
        fit(Fetching(), lasso(), max_steps=1)


def test_calibration_is_in_full_precision_under_autocast():
    assert_calibrated_on(IMAGES, precision="bf16-mixed")


def test_the_other_lightning_package():
    class Other(Steps, lightning.pytorch.LightningModule):
        pass

    assert_calibrated_on(IMAGES, Other, package=lightning.pytorch)


def test_an_average_of_the_weights_is_refitted_too():
    dense = Residual(norm=False)
    module = Classifier(copy.deepcopy(dense), lr=0)
    fit(module, EMAWeightAveraging(decay=0.99), lasso(start_step=1), max_steps=3)
    assert_same_weights(module.net, pruned(dense, IMAGES)[0], 1e-4)


def test_the_best_checkpoint_loads_into_a_dense_model():
    module, saver = Classifier(), ModelCheckpoint(monitor="val_loss")
    fit(module, lasso(start_step=4), saver, val=loader(), max_epochs=2)
    assert_same_weights(prunekit.load_pruned(Classifier(), saver.best_model_path), module, 0)


@pytest.mark.slow
def test_a_compiled_network():
    dense = Residual(norm=False)
    module = Classifier(torch.compile(copy.deepcopy(dense), backend="eager"), lr=0)
    fit(module, lasso(), max_steps=2)
    assert_same_weights(module.net._orig_mod, pruned(dense, IMAGES)[0], 1e-4)
