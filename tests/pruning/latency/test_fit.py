import copy
import io
import json

import jsonargparse
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from prunekit import GroupFisherPruningCallback, LassoPruningCallback
from prunekit.errors import BudgetError
from prunekit.program import Program, Result, Step, Weight
from prunekit.pruning.latency import Latency, inputs
from tests.modules import Classifier, fit, loader
from tests.pruning.latency.networks import X, chain, widths


def fisher(resource="latency"):
    return GroupFisherPruningCallback(keep=0.5, resource=resource, interval=2, end_step=6)


def run(callback, *others, **options):
    torch.manual_seed(0)
    module = Classifier(chain(128, 192, 128))
    fit(module, callback, *others, data=loader(4, size=8), max_steps=8, **options)
    return module.net


def share(clock, net):
    return clock.seconds(net, X) / clock.seconds(chain(128, 192, 128), X)


@pytest.fixture
def clock(clock):
    clock.unprofiled = lambda net: 2e6 * ((sum(widths(net)) - 24) / 424) ** 0.5  # so that the table needs correcting
    return clock


def checkpoint_at_step_4(tmp_path, callback):
    net = run(callback, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1))
    return net, tmp_path / "step=4.ckpt"


@pytest.mark.parametrize("make", [fisher, lambda: LassoPruningCallback(keep=0.5, resource="latency", samples=16)])
def test_a_fit_ends_at_half_the_time(clock, make):
    callback = make()
    assert 0.45 <= share(clock, run(callback)) <= 0.5
    assert callback.done


def test_a_speed_out_of_reach_is_an_error_in_the_first_step(clock):
    clock.unprofiled, module = lambda net: 1e7, Classifier(chain())
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(BudgetError, match="of the latency"):
        fit(module, fisher(), max_steps=8)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_run_resumed_without_the_cache_makes_the_same_cuts_from_its_checkpoint(clock, tmp_path, monkeypatch):
    unbroken, path = checkpoint_at_step_4(tmp_path, fisher())
    assert torch.load(path, weights_only=True)
    monkeypatch.setenv("PRUNEKIT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(Latency, "measure", None)
    assert widths(run(fisher(), ckpt_path=path)) == widths(unbroken)


@pytest.mark.parametrize("before", ["flops", Latency(batch_size=2)], ids=["flops", "another_target"])
def test_a_run_resumed_with_a_new_target_measures_it(clock, tmp_path, before):
    _, path = checkpoint_at_step_4(tmp_path, fisher(before))
    clock.batches.clear()
    assert 0.45 <= share(clock, run(fisher(), ckpt_path=path)) <= 0.5
    assert clock.batches == {1}


def reloaded(program):
    torch.save(inputs.to_plain(program), file := io.BytesIO())
    return inputs.from_plain(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def test_a_recorded_step_survives_a_weights_only_checkpoint():
    net, x = nn.Sequential(nn.Linear(4, 8)), torch.zeros(3, 4)
    steps = (
        Step("0", (x,)),
        Step(torch.Tensor.__getitem__, (Result(0, ()), (..., slice(None, 4)))),
        Step(F.linear, (Result(1, ()),), {"weight": Weight("0.weight"), "bias": None}),
        Step(torch.cat, ([Result(2, ()), Result(0, ())],), {"dim": 1}),
    )
    expected = torch.cat([F.linear(net(x)[:, :4], net[0].weight), net(x)], dim=1)
    torch.testing.assert_close(reloaded(Program(steps)).run(net), expected)


def test_a_checkpoint_holds_the_shape_of_an_image_and_not_the_image():
    image = torch.linspace(0, 1, 768).view(3, 16, 16)
    [stored] = reloaded(Program.of([image])).steps[0].args[0]
    assert stored.shape == image.shape
    assert abs(torch.corrcoef(torch.stack([stored.flatten(), image.flatten()]))[0, 1]) < 0.2


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.out = nn.Embedding(9000, 64), nn.Linear(64, 512), nn.Linear(512, 4)

    def forward(self, ids):
        return self.out(self.hidden(self.embed(ids)).relu().mean(1))


def numbers_in(value):
    if isinstance(value, torch.Tensor):
        return set(value.flatten().tolist())
    if isinstance(value, dict):
        value = list(value.values())
    return set().union(*map(numbers_in, value)) if isinstance(value, list | tuple) else {value}


@pytest.mark.parametrize(
    ("net", "rows"),
    [
        (lambda: nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 4)), torch.rand(4, 64) + 3),
        (Tokens, torch.randint(5000, 9000, (4, 12))),
    ],
    ids=["table", "token ids"],
)
def test_checkpoint_and_cache_hold_no_sample_and_the_run_resumes(clock, tmp_path, net, rows):
    clock.unprofiled, data = lambda net: 0, [(rows, torch.arange(4))] * 8
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(Classifier(net(), lr=0), fisher(), saver, data=data, max_steps=8)
    states = torch.load(tmp_path / "step=4.ckpt", weights_only=True)["callbacks"]
    (state,) = (state for key, state in states.items() if "Fisher" in key)
    cached = [json.loads(file.read_text()) for file in (tmp_path / "cache").rglob("*.json")]
    assert cached
    assert not numbers_in([state, cached]) & numbers_in(rows)
    assert str(tmp_path) not in repr([state, cached])
    fit(Classifier(net(), lr=0), resumed := fisher(), data=data, max_steps=8, ckpt_path=tmp_path / "step=4.ckpt")
    assert resumed.done


def test_a_checkpoint_holds_the_form_of_python_values_and_not_their_content():
    given = {"texts": ["Ann"], "file": "/home/ann/1.wav", "ids": [[7, 8, 9, 5, 6]], "age": 37.0}
    given |= {"mode": "fast", "size": (24, 32), "lengths": torch.tensor([9]), "mask": torch.tensor([[True, False]])}
    stored = reloaded(Program.of(given)).steps[0].kwargs
    assert (stored.pop("lengths").tolist(), stored.pop("mask").tolist()) == ([8], [[True, True]])
    assert stored == {"texts": ["xxx"], "file": "x" * 15, "ids": [[1] * 5], "age": 64, "mode": "fast", "size": (24, 32)}


def test_a_batch_on_the_second_axis_is_grown_there():
    grown = inputs.batched(Program((Step("", (torch.rand(5, 2, 3),)),), samples=2), nn.GRU(3, 4), 7)
    assert (grown.input_shapes(), grown.samples) == ([[5, 7, 3]], 7)


def test_yaml_builds_a_latency_budget():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(GroupFisherPruningCallback, "pruner")
    text = (
        "pruner: {resource: {class_path: prunekit.Latency, init_args: {runtime: onnxruntime, device: cpu, threads: 2}}}"
    )
    resource = parser.instantiate_classes(parser.parse_string(text)).pruner.pruner.resource
    assert repr(resource) == "Latency(runtime='onnxruntime', device='cpu', batch_size=1, threads=2)"
