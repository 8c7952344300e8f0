"""The numbers that parents keep, and the record of past cuts: through plans, files, copies and replaced modules."""

import copy
import json
import pickle

import pytest
import torch
from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import nn

import prunekit
from prunekit import Plan
from prunekit.errors import CheckpointError
from prunekit.surgery import apply_cut, regrow
from tests.graph import attention_models as models
from tests.graph.attention_models import Transformer
from tests.oracles import assert_equals_twin, kept_twin, randomized

X = torch.randn(2, 3, 12, 20, generator=torch.Generator().manual_seed(0))


class Halves(nn.Module):
    """Only `for_export` reads `c`. The other numbers equal widths by chance."""

    def __init__(self):
        super().__init__()
        self.c, self.batch_size, self.patience, self.temperature = 16, 16, 32, 16
        self.first, self.inner, self.last = nn.Conv2d(3, 32, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(48, 2, 1)

    def join(self, a, b):
        return self.last(torch.cat([a, b, b + self.inner(b)], 1)) / self.temperature

    def forward(self, x):
        return self.join(*self.first(x).chunk(2, 1))

    def for_export(self, x):
        return self.join(*self.first(x).split((self.c, self.c), 1))


class Sized(nn.Module):
    """Each number is needed, but for `image_size`."""

    def __init__(self):
        super().__init__()
        self.hidden_size, self.flat_features, self.image_size = 24, 20 * 12, 20
        self.conv, self.linear = nn.Conv2d(3, 20, (1, 20)), nn.Linear(240, 24)
        self.norm, self.last = nn.LayerNorm(24, elementwise_affine=False), nn.Linear(24, 2)

    def forward(self, x):
        x = self.conv(x.view(len(x), 3, -1, self.image_size)).view(-1, self.flat_features)
        return self.last(self.norm(self.linear(x) + torch.zeros(len(x), self.hidden_size)))


def test_a_split_size_follows_though_no_traced_pass_reads_it_and_equal_numbers_stay():
    model = Halves()
    plan = prunekit.prune(model, X, keep=0.4)
    assert plan.attributes == {"c": 8}
    torch.testing.assert_close(model.for_export(X), model(X))


def test_numbers_that_the_code_needs_follow():
    model = randomized(Sized())
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, X, keep=0.4, round_to=1)
    hidden, flat = model.linear.weight.shape
    assert plan.attributes == {"hidden_size": hidden, "flat_features": flat, "norm.normalized_shape[0]": hidden}
    assert_equals_twin(model, dense, plan, X, twin_of=kept_twin)


BUILDERS = {
    "split": Halves,
    "sizes": Sized,
    "heads": lambda: Transformer(width=16, depth=1),
    "multihead": lambda: Transformer(models.Stock, depth=1),
}


def numbers(model):
    own = [{name: x for name, x in vars(module).items() if type(x) in (int, bool, tuple)} for module in model.modules()]
    return own, [type(module) for module in model.modules()]


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_plan_an_export_and_bare_weights_restore_the_numbers_and_regrow_undoes_them(build):
    model = build()
    prunekit.prune(model, X, keep=0.3, round_to=2).save("plan.json")
    prunekit.export(model, X, "model.safetensors")
    torch.save({f"net.{key}": value for key, value in model.state_dict().items()}, "bare.pt")
    assert numbers(Plan.load("plan.json").apply(build())) == numbers(model) != numbers(build())
    for file in ("model.safetensors", "bare.pt"):
        loaded = prunekit.load_pruned(build(), file)
        assert numbers(loaded) == numbers(model)
        torch.testing.assert_close(loaded(X), model(X))
    for pruned in (model, loaded):
        regrow(pruned)
        assert numbers(pruned) == numbers(build())
        assert not Plan.of(pruned).attributes


def test_bare_weights_that_fit_fewer_or_narrower_heads_ask_for_the_plan_and_change_nothing():
    class Ambiguous(models.SizedByInput):
        def __init__(self, width, heads):
            super().__init__(width, heads)
            del self.head_dim

    model, fresh = Transformer(Ambiguous, 32, depth=1), Transformer(Ambiguous, 32, depth=1)
    prunekit.prune(model, X, keep=0.4)
    torch.save(model.state_dict(), "bare.pt")
    before = copy.deepcopy(fresh)
    with pytest.raises(CheckpointError, match=r"without their plan.*blocks.0.attn.num_heads"):
        prunekit.load_pruned(fresh, "bare.pt")
    torch.testing.assert_close(fresh.state_dict(), before.state_dict())
    assert numbers(fresh) == numbers(before)
    torch.testing.assert_close(prunekit.load_pruned(Plan.of(model).apply(fresh), "bare.pt")(X), model(X))


def test_a_plan_refuses_other_numbers_and_damaged_ones():
    plan = prunekit.prune(Transformer(depth=1), X, keep=0.6)
    other = Transformer(heads=2, depth=1)
    with pytest.raises(CheckpointError, match="num_heads' to be 4, but it is 2"):
        plan.apply(other)
    assert not Plan.of(other).kept
    data = json.loads(json.dumps(plan.to_dict()))
    data["attributes"]["blocks.0.attn.num_heads"]["value"] = 0
    with pytest.raises(CheckpointError, match="damaged"):
        Plan.from_dict(data)


def test_a_cut_applies_to_a_copy_of_a_part_of_the_model():
    model = nn.Sequential(Transformer(depth=1))
    average, analysis = copy.deepcopy(model[0]), prunekit.trace(model, X)
    heads = next(group for group in analysis.groups if group.heads)
    apply_cut(average, analysis.remove(model, [heads.first]).under("0"))
    assert average.blocks[0].attn.num_heads == 3
    torch.testing.assert_close(average(X), model(X))


def test_the_record_of_cuts_survives_replaced_modules_copies_and_casts():
    def build():
        return nn.Sequential(nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 2, 1))

    def replace_norm(model):
        norm = nn.BatchNorm2d(model[1].num_features)
        norm.load_state_dict(model[1].state_dict())
        model[1] = norm

    model = randomized(build())
    dense, first = copy.deepcopy(model), prunekit.prune(model, X, keep=0.5)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(pickle.loads(pickle.dumps(copy.deepcopy(model).double())))
    assert Plan.of(synced).kept == Plan.of(TorchSyncBatchNorm().revert(synced)).kept == first.kept
    replace_norm(model)
    prunekit.prune(model, X, keep=0.5)
    replace_norm(model)
    assert_equals_twin(model, dense, Plan.of(model), X)
    assert Plan.of(model).apply(build())[1].num_features == 8
    model[2] = nn.Conv2d(8, 5, 1)
    assert "2.weight" not in Plan.of(model).kept
