"""Calibration sees what the network really gets, from all over the data, and leaves no mark."""

import copy
import csv
import logging
import random
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, SubsetRandomSampler, TensorDataset

import prunekit
from prunekit import AutoPruningCallback, DistillationCallback
from prunekit.errors import UnsupportedError
from prunekit.pruning.pruner import OneShotPruner
from tests.gaussians import Task, accuracy, batches, data, mlp, trained
from tests.modules import fit, trainer
from tests.oracles import leftovers


class Spy(OneShotPruner):
    """Keeps each calibration batch's arguments, and takes eight units of the first group."""

    def __init__(self, samples=512):
        self.samples, self.arguments = samples, []
        super().__init__(keep=0.95)

    def choose(self, step):
        with self.calibrate(samples=self.samples) as calibration:
            self.arguments = [batch.program().steps[0].args for batch in calibration.whole()]
        return self.analysis.groups[0].first + np.arange(8)

    @property
    def rows(self):
        return torch.cat([args[0] for args in self.arguments])


def spied(module, *callbacks, samples=512, **options):
    spy = Spy(samples)
    fit(module, prunekit.PruningCallback(spy), *callbacks, **{"data": batches(), "max_steps": 1, **options})
    return spy


class AtTheCut(pl.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if not trainer.global_step:
            self.net = copy.deepcopy(module.net)


@pytest.mark.parametrize(
    "pruner", [AutoPruningCallback, lambda: prunekit.LassoPruningCallback(keep=0.5)], ids=["auto", "lasso"]
)
def test_the_weights_that_the_user_gave_are_cut_whatever_the_first_step_does(pruner):
    nets = []
    for rate in (0, 1.0):
        fit(Task(lr=rate), callback := pruner(), watcher := AtTheCut(), data=batches(), max_steps=3)
        assert callback.history[0][0] == 0
        nets.append(watcher.net)
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict(), atol=0, rtol=0)
    assert accuracy(nets[1]) > accuracy(trained()) - 0.02


def unnormalised():
    x, y = data()
    return DataLoader(TensorDataset(x * 20 + 50, y), batch_size=32)


class Normalises(Task):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].sub_(50).div_(20)


class NormalisingCallback(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0] = (batch[0] - 50) / 20


class NormalisingData(pl.LightningDataModule):
    transferred = 0

    def train_dataloader(self):
        return unnormalised()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transferred += 1
        return (batch[0] - 50) / 20, batch[1]


@pytest.mark.parametrize("where", ["module", "callback", "data module"])
def test_a_hook_that_normalises_the_batch_is_seen(where):
    module, spy = Normalises() if where == "module" else Task(), Spy()
    callbacks = [prunekit.PruningCallback(spy), *([NormalisingCallback()] if where == "callback" else [])]
    source = NormalisingData() if where == "data module" else unnormalised()
    trainer(*callbacks, max_steps=2, limit_val_batches=0).fit(module, source)
    torch.testing.assert_close(spy.rows, data()[0], atol=1e-5, rtol=0)
    assert getattr(source, "transferred", 2) == 2


class TakesLengths(nn.Sequential):
    def forward(self, x, lengths, scale):
        mask = torch.arange(x.shape[1]) < torch.tensor(lengths)[:, None]
        return super().forward(x * mask * scale)


def test_each_batch_hands_the_network_its_own_python_values():
    class Module(Task):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch["x"], batch["lengths"], batch["scale"]), batch["y"])

    given = [
        {"x": x, "y": y, "lengths": [4 + index] * len(x), "scale": 1.0 + index}
        for index, (x, y) in enumerate(batches(96))
    ]
    spy = Spy()
    trainer(prunekit.PruningCallback(spy), max_steps=1).fit(Module(TakesLengths(*mlp())), (each for each in given))
    assert [args[1:] for args in spy.arguments] == [(each["lengths"], each["scale"]) for each in given]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def by_class(samples=3000):
    x, y = data(samples)
    order = y.argsort(stable=True)
    return TensorDataset(x[order], y[order])


SORTED = {
    "loader": lambda: DataLoader(by_class(), batch_size=128),
    "list": lambda: list(DataLoader(by_class(), batch_size=16)),
    "stream": lambda: DataLoader(Stream(by_class()), batch_size=16),
    "generator": lambda: (batch for batch in DataLoader(by_class(), batch_size=16)),
}


@pytest.mark.parametrize("kind", SORTED)
def test_sorted_data_is_read_from_all_over(kind):
    spy = spied(Task(), data=SORTED[kind](), samples=256, max_steps=-1, max_epochs=1, limit_train_batches=1.0)
    assert trained()(spy.rows).argmax(1).bincount(minlength=10).min() >= 8
    prunekit.prune(net := trained(), torch.zeros(1, 16), data=SORTED[kind](), samples=256)
    assert accuracy(net) > accuracy(trained()) - 0.02


def test_a_samplers_split_is_kept():
    loader = DataLoader(TensorDataset(*data()), batch_size=10, sampler=SubsetRandomSampler(range(100)))
    rows = spied(Task(), data=loader, samples=50).rows
    assert (rows[:, None] == data()[0][:100]).all(2).any(1).all()


@pytest.mark.parametrize(
    "pack",
    [lambda x, y: [x, y], lambda x, y: (x, y), lambda x, y: {"label": y, "input": x}],
    ids=["list", "tuple", "dict"],
)
def test_prune_takes_batches_with_labels(pack):
    prunekit.prune(labelled := trained(), torch.zeros(1, 16), data=[pack(*batch) for batch in batches()])
    prunekit.prune(bare := trained(), torch.zeros(1, 16), data=[x for x, _ in batches()])
    torch.testing.assert_close(labelled.state_dict(), bare.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: [x]], ids=["bare", "listed"])
def test_calibration_data_without_labels_passes_hooks_that_unpack(pack):
    class Unpacks(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return x * 2, y

    spy, given = Spy(), data(60, seed=3)[0]
    spy.calibration_data = [pack(part) for part in given.split(20)]
    fit(Unpacks(), prunekit.PruningCallback(spy), data=batches(), max_steps=1)
    torch.testing.assert_close(spy.rows, 2 * given)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.heads = nn.Linear(16, 32), nn.ModuleList([nn.Linear(32, 10), nn.Linear(32, 10)])
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)) for _ in range(3))

    def forward(self, x, head=0, drop=0.0):
        x = self.stem(x)
        for block in self.blocks:
            if not self.training or torch.rand(()) >= drop:
                x = x + block(x)
        return self.heads[head](x.relu())


PATHS = {
    "LayerDrop": lambda module, index: (0, 0.6),
    "heads by step": lambda module, index: (module.global_step % 2, 0.0),
    "heads by batch": lambda module, index: (int(index % 4 == 3), 0.0),
}


@pytest.mark.parametrize(("path", "batch_size"), [*((path, 32) for path in PATHS), ("heads by step", 320)])
def test_paths_that_change_from_step_to_step_need_no_start_step(path, batch_size):
    class Module(Task):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0], *PATHS[path](self, batch_idx)), batch[1])

    module, callback = Module(Blocks(), lr=1e-3), AutoPruningCallback(keep=0.3, start_step=0)
    fit(module, callback, data=batches(batch_size=batch_size), max_steps=12)
    assert [step for step, _ in callback.history] == [0]
    assert callback.history[0][1] <= 0.3
    assert module.net(data()[0], head=path != "LayerDrop").shape == (320, 10)


def test_an_attribute_that_only_a_hook_sets_reaches_the_copies():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x * self.scale)

    class Module(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.scale = 1.0

    fit(module := Module(Scaled(*trained())), AutoPruningCallback(), data=batches(), max_steps=1)
    assert prunekit.Plan.of(module).kept
    assert accuracy(module.net) > 0.95


def test_a_step_that_fails_on_a_copy_ahead_of_its_layers_is_explained_and_nothing_changes():
    class Module(Task):
        def training_step(self, batch, batch_idx):
            raise KeyError("offset")

    with pytest.raises(UnsupportedError, match=r"on a copy of the module, where it failed \(KeyError: 'offset'\)"):
        fit(module := Module(), AutoPruningCallback(), data=batches(), max_steps=1)
    assert not prunekit.Plan.of(module).kept


class Failing(nn.ReLU):
    countdown = None

    def forward(self, x):
        Failing.countdown -= 1
        if not Failing.countdown:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


def test_running_out_of_memory_in_any_extra_pass_is_raised():
    def run(countdown):
        Failing.countdown, net = countdown, trained()
        net[1] = Failing()
        options = {"data": batches(32, batch_size=16), "val": batches(16), "num_sanity_val_steps": 0}
        fit(Task(net), AutoPruningCallback(samples=32), max_steps=3, **options)

    run(-1)
    passes = -1 - Failing.countdown
    for countdown in range(1, passes, max(1, passes // 25)):
        with pytest.raises(torch.OutOfMemoryError):
            run(countdown)


# Effects.


class OneByOne(Task):
    def training_step(self, batch, batch_idx):
        x = batch[0]
        for layer in self.net:
            x = layer(x)
        with open("losses.csv", "a", newline="") as file:
            csv.writer(file).writerow([self.global_step])
        return F.cross_entropy(x, batch[1])


def test_a_step_that_appends_to_a_file_does_so_once_under_distillation():
    fit(OneByOne(), AutoPruningCallback(), DistillationCallback(), data=batches(), max_steps=4)
    assert Path("losses.csv").read_text().split() == ["0", "1", "2", "3"]


def test_files_of_prediction_and_testing_are_untouched_and_their_outputs_keep_their_width():
    class Writes(Task):
        def test_step(self, batch, batch_idx):
            torch.save(self.net(batch[0]), "test.pt")
            Path("old.txt").unlink()

        def predict_step(self, batch, batch_idx):
            scores = self.net(batch[0]).numpy()
            features = self.net[0](batch[0]).numpy()
            with sqlite3.connect("rows.db") as rows:  # native code
                rows.execute("insert into scores values (?)", (scores.tobytes(),))
            np.save("features.npy", features)

    with sqlite3.connect("rows.db") as rows:
        rows.execute("create table scores (blob)")
    before = {Path(name): b"mine" for name in ("test.pt", "old.txt", "features.npy")}
    for path, content in before.items():
        path.write_bytes(content)
    fit(module := Writes(), AutoPruningCallback(keep=0.7), data=batches(), max_steps=1)
    assert {path: path.read_bytes() for path in before} == before
    assert rows.execute("select count(*) from scores").fetchone() == (0,)
    assert module.net[0].out_features == 48 > module.net[2].out_features


class Shuffling(Sampler):
    def __init__(self, order, shuffle):
        self.order, self.shuffle = order, shuffle

    def __iter__(self):
        self.shuffle(self.order)
        yield from self.order

    def __len__(self):
        return len(self.order)


class Noisy(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.draws = {"noise": np.random.default_rng(3)}

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0 * self.draws["noise"].random(), y * 1


def hidden_stream(rows):
    source = iter(rows)
    return DataLoader(type("Hidden", (IterableDataset,), {"__iter__": lambda self: source})(), batch_size=16)


LOADERS = [
    lambda rows: DataLoader(rows, batch_size=16),
    lambda rows: DataLoader(rows, batch_size=16, shuffle=True),
    lambda rows: DataLoader(rows, batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(2)),
    lambda rows: DataLoader(rows, batch_size=16, sampler=Shuffling(list(range(len(rows))), random.shuffle)),
    lambda rows: DataLoader(rows, batch_size=16, sampler=Shuffling(np.arange(len(rows)), np.random.shuffle)),
    lambda rows: DataLoader(Noisy(*rows.tensors), batch_size=24),
    lambda rows: DataLoader(list(DataLoader(rows, batch_size=16)), batch_size=None),
    lambda rows: DataLoader(Stream(rows), batch_size=16),
    lambda rows: iter(DataLoader(rows, batch_size=16)),
    hidden_stream,
]


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


STEPS = []
EFFECTS = [
    lambda self, text: append("appended.txt", text),
    lambda self, text: Path(f"file-{len(list(Path().glob('file-*')))}").write_text(text),
    lambda self, text: self.file.write(text),
    lambda self, text: self.writer.writerow([text]),
    lambda self, text: self.kept.append(text),
    lambda self, text: torch.save(text, f"saved-{self.global_step}-{len(self.kept)}.pt"),
    lambda self, text: logging.getLogger("users").warning(text),
    lambda self, text: print(text),
]
HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer", "callback", "on_train_batch_start", "training_step")


class Drawn(Task):
    """Each of its hooks may change the batch, and may have effects."""

    def __init__(self, draw, file):
        super().__init__(lr=draw.choice([0, 1e-2, 1.0]))
        self.changes = {hook: (draw.uniform(0.5, 2), draw.random() < 0.5) for hook in draw.sample(HOOKS, 3)}
        self.effects = {hook: draw.sample(EFFECTS, 2) for hook in (*HOOKS, "validation_step")}
        self.file, self.writer, self.kept, self.inputs = file, csv.writer(file), [], []

    def at(self, hook, batch):
        STEPS.append(hook)
        for effect in self.effects[hook]:
            effect(self, f"{hook} {batch[1].tolist()}")
        if hook in self.changes and self.trainer.training:
            factor, is_in_place = self.changes[hook]
            batch[0] = batch[0].mul_(factor).add_(1) if is_in_place else batch[0] * factor + 1
        return batch

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return self.at("on_before_batch_transfer", list(batch))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.at("on_after_batch_transfer", batch)

    def on_train_batch_start(self, batch, batch_idx):
        self.at("on_train_batch_start", batch)

    def training_step(self, batch, batch_idx):
        self.inputs.append(self.at("training_step", batch)[0].clone())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step(self.at("validation_step", batch), batch_idx)


@pytest.mark.parametrize("seed", range(20))
def test_calibration_gets_the_inputs_of_real_steps_and_the_run_is_as_without_it(seed, monkeypatch, capsys, caplog):
    def outcome(folder, *callbacks):
        monkeypatch.chdir(folder)
        pl.seed_everything(seed, verbose=False)
        draw = random.Random(seed)
        STEPS.clear()
        caplog.clear()
        hook = pl.callbacks.LambdaCallback(
            on_train_batch_start=lambda _, module, batch, index: module.at("callback", batch)
        )
        with open("open.txt", "w") as file:
            module, loader = Drawn(draw, file), LOADERS[seed % len(LOADERS)](TensorDataset(*data(64)))
            run = trainer(*draw.sample([hook, *callbacks], 1 + len(callbacks)), max_epochs=1 + seed // len(LOADERS))
            run.fit(module, loader, batches(16))
        assert not leftovers(module)
        files = {path.name: path.read_bytes() for path in Path().iterdir()}
        logged = [record.message for record in caplog.records if record.name == "users"]
        return torch.cat(module.inputs), (files, logged, capsys.readouterr().out, module.kept, list(STEPS))

    folders = [Path(name).absolute() for name in ("plain", "pruned")]
    for folder in folders:
        folder.mkdir()
    spy = Spy()
    inputs, effects = outcome(folders[0])
    pruned_inputs, pruned_effects = outcome(folders[1], prunekit.PruningCallback(spy), DistillationCallback())
    assert pruned_effects == effects
    assert torch.equal(pruned_inputs, inputs)
    assert sorted(spy.rows.tolist()) == sorted(inputs[:64].tolist())
