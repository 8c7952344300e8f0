"""Probes and refits run from stored activations. The oracle is the same model run from its start every time."""

import collections
import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prunekit import AutoPruner, LassoPruner
from prunekit.errors import TrainingError
from prunekit.pruning.calibration import store
from tests.modules import Residual
from tests.oracles import randomized
from tests.pruning.lasso.support import assert_same_weights, error, with_copies

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
X = torch.randn(96, 3, 6, 6, generator=torch.Generator().manual_seed(1))


def pruned(dense, kind=AutoPruner, batch_size=32, x=X):
    model = copy.deepcopy(dense)
    kind(model, x[:1], keep=0.5, round_to=1).prune(x.split(batch_size), progress=False)
    return model


class Varied(Residual):
    """`between` stands behind its stem. With `leaves_torch`, its input passes NumPy, so nothing can be replayed."""

    leaves_torch = False

    def __init__(self, between):
        super().__init__()
        self.between = between

    def forward(self, x):
        x = self.between(self.stem(torch.from_numpy(x.numpy()) if self.leaves_torch else x))
        x += self.b(self.a(x).relu())
        return self.fc(self.top(F.relu(x, inplace=True)).relu().mean((2, 3)))


def hidden(x):
    with torch._C.DisableTorchFunction():
        return x.relu()


def filled_unseen(x):
    """As a C++ extension fills the tensor that it is handed."""
    out = torch.zeros_like(x)
    with torch._C.DisableTorchFunction():
        out.data.copy_(x.relu())
    return out + 0 * x


def through_a_view(x):
    x[:, :, :3].mul_(2)
    return x.relu()


BETWEEN = {
    "plain": torch.relu,
    "hidden code": hidden,
    "native writes": filled_unseen,
    "a write to a view": through_a_view,
    "a branch on the data": lambda x: x.relu() if x[0, :, 0, 0].isfinite().all() and len(x) else x,
}


@pytest.mark.parametrize(("name", "kind"), [*((name, AutoPruner) for name in BETWEEN), ("plain", LassoPruner)])
def test_the_result_is_that_of_running_the_model_from_its_start(name, kind):
    dense = randomized(Varied(BETWEEN[name])).eval()
    replayed = pruned(dense, kind)
    dense.leaves_torch = True
    assert_same_weights(replayed, pruned(dense, kind), 1e-3)


def test_batches_that_take_another_branch_are_not_replayed_on_the_first_one_s():
    class Switching(Varied):
        def forward(self, x, switch):
            return super().forward(x if switch.all() else 3 * x.flip(1))

    dense, results = randomized(Switching(torch.relu)).eval(), []
    batches = [(x, torch.full((32,), number != 1)) for number, x in enumerate(X.split(32))]
    for dense.leaves_torch in (False, True):
        results.append(copy.deepcopy(dense))
        LassoPruner(results[-1], batches[0], keep=0.5, round_to=1).prune(batches, progress=False)
    assert_same_weights(*results, 1e-3)


def test_neither_the_batch_size_nor_the_order_nor_spilling_changes_the_result(monkeypatch):
    dense = randomized(Residual()).eval()
    expected = pruned(dense)
    monkeypatch.setattr(store, "CPU_BYTES", 0)
    assert_same_weights(pruned(dense, batch_size=20, x=X.flip(0)), expected, 1e-3)


ROWS = collections.Counter()


class Counted(nn.Linear):
    """The rows that pass it are counted by an op of the pass, which a replay runs too."""

    def forward(self, x):
        return counted(super().forward(x))


@torch.overrides.wrap_torch_function(lambda x: (x,))
def counted(x):
    ROWS["all"] += len(x)
    return x + 0


@pytest.mark.parametrize("kind", [AutoPruner, LassoPruner])
def test_the_first_layer_runs_no_more_often_in_a_deep_model(kind):
    found = []
    for depth in (2, 8):
        blocks = (module for _ in range(depth) for module in (nn.Linear(12, 12), nn.Tanh()))
        model, x = nn.Sequential(Counted(4, 12), *blocks, nn.Linear(12, 3)), torch.randn(64, 4)
        pruner = kind(model, x[:1], keep=0.7, round_to=1)
        ROWS.clear()
        pruner.prune(x.split(32), progress=False)
        found.append(ROWS["all"])
    assert found[0] == found[1] < 4 * 64


def test_a_vocabulary_is_refitted_without_being_stored(monkeypatch):
    dense, x = nn.Sequential(with_copies(nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 20_000)), torch.randn(32, 40, 6)
    usage = shutil.disk_usage(".")._replace(free=10**6)  # the logits would take 100 MB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert error(pruned(dense, x=x), dense, x[:2]) < 1e-3


def test_a_forecast_that_is_wider_than_its_input_is_no_vocabulary():
    """Four channels carry the level of the whole forecast, to which a softmax over it would be blind."""
    dense, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 48)), torch.randn(128, 5, 16)
    with torch.no_grad():
        dense[0].weight.copy_(torch.eye(16))
        dense[2].weight[:, :4] = 3
    assert error(pruned(dense, x=x), dense, x) < 0.1


def test_a_temporary_folder_without_room_is_refused_before_the_work(monkeypatch):
    dense, x = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256)), torch.randn(64, 200, 6)
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TrainingError, match=r"needs \d+ MB more, and 1 MB are free. Point TMPDIR"):
        pruned(dense, x=x)
