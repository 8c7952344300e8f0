"""What `forward`, `predict_step` and `test_step` need, though `fit` never calls them."""

import collections
import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit.errors import ConfigError
from tests.modules import Classifier, dataset, fit, loader, trainer
from tests.oracles import zeroed_twin

X, _ = dataset(8).tensors


def pruner(**options):
    return prunekit.GroupFisherPruningCallback(interval=1, end_step=2, round_to=1, **options)


class Embedder(Classifier):
    def __init__(self):
        layers = nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(nn.Sequential(nn.Sequential(*layers), nn.Linear(32, 4)), lr=0)


class ByForward(Embedder):
    def forward(self, x):
        return self.net[0](x)


class ByPredictStep(Embedder):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"embedding": self.net[0](batch[0]).cpu().numpy()}


class ForTheSecondLoader(Embedder):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net[0](batch[0]) if dataloader_idx else self.net(batch[0])


class FromInputsAlone(Embedder):
    def predict_step(self, images):
        return [F.normalize(self.net[0](images))]


class ByTestStep(Embedder):
    def test_step(self, batch, batch_idx):
        self.log("seen", 1.0)
        return {"embedding": self.net[0](batch[0])}


@pytest.mark.parametrize("kind", [ByForward, ByPredictStep, ForTheSecondLoader, FromInputsAlone, ByTestStep])
def test_embedding_that_another_method_returns_keeps_its_width(kind):
    fit(module := kind(), callback := pruner(), max_steps=2)
    assert callback.done
    assert module.net[0](X).shape == (8, 32)


def test_ignored_output_may_narrow_and_a_frozen_group_names_its_output():
    fit(ByTestStep(), callback := pruner(), max_steps=2)
    assert callback.analysis.groups[1].frozen_because == "reaches an output of the model ('embedding')"
    fit(module := ByTestStep(), pruner(ignore_outputs=["embed*"], min_group_keep=0.6), max_steps=2)
    assert module.net[0](X).shape[1] < 32
    with pytest.raises(ConfigError, match=r"'embedings' matches no output.*'embedding'"):
        fit(ByTestStep(), pruner(ignore_outputs=["embedings"]), max_steps=2)


class WithExtras(Embedder):
    def __init__(self):
        super().__init__()
        self.second_head, self.second_stem = nn.Linear(32, 2), nn.Conv2d(3, 24, 3)
        self.register_buffer("prototypes", torch.randn(5, 32))

    def scores(self, x):
        features = self.net[0][1:](self.net[0][0](x) + self.second_stem(x))
        return self.second_head(features), features @ self.prototypes.T

    def test_step(self, batch, batch_idx):
        self.log("best", sum(part.max() for part in self.scores(batch[0])))


def test_layers_and_buffers_that_only_test_step_uses_shrink_along():
    module = WithExtras()
    dense = copy.deepcopy(module)
    fit(module, callback := pruner(keep=0.1), max_steps=2)
    assert module.prototypes.shape[1] < 32
    torch.testing.assert_close(module.scores(X), zeroed_twin(dense, callback.plan).scores(X))
    assert trainer().test(module, loader(), verbose=False)[0].keys() == {"best"}


def test_method_that_cannot_be_traced_is_named_before_the_first_cut():
    class OtherBatches(Embedder):
        def test_step(self, batch, batch_idx):
            return self.net[0](batch["image"])

    with pytest.warns(prunekit.PrunekitWarning, match=r"`test_step` could not be traced.*test_entry_points\.py:\d+"):
        fit(OtherBatches(), pruner(), max_steps=2)


@dataclass(slots=True, frozen=True)
class Slotted:
    logits: torch.Tensor
    features: object


class Callable:
    def __init__(self, *parts):
        self.parts = parts

    def __call__(self):
        return self.parts


CONTAINERS = {
    "slots": Slotted,
    "deep": lambda logits, features: Slotted(logits, Slotted(logits, Slotted(logits, features))),
    "deque": lambda *parts: collections.deque(parts),
    "set": lambda *parts: set(parts),
    "callable": Callable,
    "closure": lambda logits, features: (logits, lambda: features),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_features_keep_their_width_in_any_container(container):
    class Both(nn.Sequential):
        def forward(self, x):
            features = self[1](self[0](x).relu())
            return CONTAINERS[container](self[2](features), features)

    net = Both(nn.Linear(6, 40), nn.Linear(40, 20), nn.Linear(20, 4))
    prunekit.prune(net, torch.rand(1, 6), round_to=1)
    assert (net[0].out_features < 40, net[1].out_features) == (True, 20)
