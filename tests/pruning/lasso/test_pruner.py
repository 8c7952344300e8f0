import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import prunekit
from prunekit import LassoPruner, PrunekitWarning
from prunekit.errors import BudgetError, ConfigError, DataError, TraceError, TrainingError, UnsupportedError
from prunekit.pruning.calibration import regressions, store
from prunekit.pruning.lasso import LassoOptions
from tests.modules import Residual
from tests.oracles import leftovers
from tests.pruning.lasso.support import assert_same_weights, error, merely_cut, pruned, with_copies


def pair(width=16):
    return nn.Sequential(nn.Conv2d(8, width, 3), nn.ReLU(), nn.Conv2d(width, 12, 3))


@pytest.mark.parametrize("seed", range(8))
def test_a_layer_of_copies_is_halved_without_loss(seed):
    torch.manual_seed(seed)
    dense, x = pair(), torch.randn(128, 8, 8, 8)
    with_copies(dense[0])
    model, plan = pruned(dense, x)
    assert sorted(index % 8 for index in plan.kept["0.weight"][0]) == list(range(8))
    assert error(model, dense, torch.randn_like(x)) < 0.005


class Functional(nn.Module):
    def __init__(self, shape, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(shape)), function

    def forward(self, x):
        return self.function(x, self.weight)


def after_conv(*layers):
    return (nn.Conv2d(3, 8, 3), *layers), (3, 11, 9)


CONSUMERS = {
    "strided": lambda: after_conv(nn.Conv2d(8, 5, (3, 2), stride=(2, 3), padding=(2, 1))),
    "dilated": lambda: after_conv(nn.Conv2d(8, 5, 3, dilation=(3, 2), padding=2, bias=False)),
    "same": lambda: after_conv(nn.Conv2d(8, 5, (2, 4), padding="same")),
    "reflected": lambda: after_conv(nn.Conv2d(8, 5, 3, padding=1, padding_mode="reflect")),
    "transposed": lambda: after_conv(nn.ConvTranspose2d(8, 5, 3, 2, 1, output_padding=1, dilation=(1, 2))),
    "flattened": lambda: after_conv(nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 5)),
    "functional": lambda: after_conv(Functional((5, 8, 3, 3), lambda x, w: F.conv2d(x, w, stride=2, padding=1))),
    "1d": lambda: ((nn.Conv1d(3, 8, 3), nn.Conv1d(8, 5, 3, stride=2)), (3, 14)),
    "3d": lambda: ((nn.Conv3d(3, 8, 2), nn.Conv3d(8, 5, 2, padding=1)), (3, 4, 5, 4)),
    "tokens": lambda: ((nn.Linear(6, 8), nn.Linear(8, 5)), (15, 6)),
    "matmul": lambda: ((nn.Linear(6, 8), Functional((8, 5), torch.matmul)), (6,)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", CONSUMERS)
def test_every_kind_of_consumer_is_reconstructed(kind):
    (first, *rest), shape = CONSUMERS[kind]()
    dense, x = nn.Sequential(with_copies(first), nn.ReLU(), *rest), torch.randn(256, *shape)
    model, plan = pruned(dense, x, batch_size=100)
    assert len(model[0].weight) == 4
    assert error(model, dense, torch.randn_like(x)) < 0.005 < 0.1 < error(merely_cut(dense, plan), dense, x)


def test_each_layer_is_fitted_from_pruned_inputs_to_dense_outputs():
    dense = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    x = torch.randn(4000, 6).double()
    model, plan = pruned(dense, x, batch_size=1000, refine=False)
    for place, outputs in ((2, plan.kept["2.weight"][0]), (4, slice(None))):
        design = F.pad(model[:place](x), (0, 1), value=1)
        best = design @ torch.linalg.lstsq(design, dense[: place + 1](x)[:, outputs]).solution
        torch.testing.assert_close(model[: place + 1](x), best, atol=1e-4, rtol=0)


def test_the_refit_makes_up_for_the_statistics_that_a_layer_norm_loses():
    dense, x = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.LayerNorm(12), nn.Linear(12, 3)), torch.randn(2000, 6)
    model, _ = pruned(dense, x, batch_size=1000)
    design = F.pad(model[:3](x), (0, 1), value=1).double()
    best = design @ torch.linalg.lstsq(design, dense(x).double(), rcond=1e-5, driver="gelsd").solution
    torch.testing.assert_close(model(x), best.float(), atol=1e-3, rtol=0)


class Branches(nn.Module):
    """A grouped convolution, a concatenation, two heads on one map, and one of them on a second map too."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(3, 8, 1)
        self.grouped, self.mix = nn.Conv2d(16, 16, 3, padding=1, groups=4), nn.Conv2d(24, 16, 1)
        self.heads = nn.ModuleList(nn.Conv2d(16, 4, 3, padding=1) for _ in range(3))

    def forward(self, x):
        x = self.mix(torch.cat([self.grouped(self.a(x).relu()).relu(), self.b(x).relu()], 1)).relu()
        outputs = [head(x) for head in self.heads] + [self.heads[2](F.max_pool2d(x, 2))]
        return torch.cat([output.flatten(1) for output in outputs], 1)


@pytest.mark.parametrize("build", [Residual, Branches])
def test_coupled_groups_are_reconstructed(build):
    dense, x = build(), torch.randn(400, 3, 6, 6)
    for layer in dense.modules():
        if isinstance(layer, nn.Conv2d):
            with_copies(layer)
    state = torch.get_rng_state()
    model, plan = pruned(dense, x, batch_size=200)
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert not leftovers(model)
    assert error(model, dense, x.flip(2)) < 0.05 * error(merely_cut(dense, plan), dense, x)


@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_dead_channels_and_copies_go_first_at_any_scale(scale, refine):
    dense, x = pair(), scale * torch.randn(128, 8, 8, 8)
    with torch.no_grad():
        dense[0].bias *= scale
        dense[0].weight[:4], dense[0].bias[:4] = 0, -1
        dense[0].weight[4:8], dense[0].bias[4:8] = dense[0].weight[8:12], dense[0].bias[8:12]
        dense[2].weight[:, :4] *= 100
    model, plan = pruned(dense, x, refine=refine)
    kept = plan.kept["0.weight"][0]
    assert len(kept) == 8
    assert min(kept) >= 4
    assert model[2].weight.isfinite().all()
    assert not refine or error(model, dense, x) < 0.005


def test_activations_far_from_zero_are_reconstructed():
    dense, x = pair(), torch.randn(128, 8, 8, 8)
    with torch.no_grad():
        with_copies(dense[0]).bias += 1e4
    model, _ = pruned(dense, x)
    assert (model(x) - dense(x)).std() < 0.05 * dense(x).std((0, 2, 3)).mean()


@pytest.mark.parametrize("live", [0, 3])
def test_the_count_is_met_when_too_few_channels_live(live):
    dense, x = pair(), torch.randn(64, 8, 8, 8)
    with torch.no_grad():
        dense[0].bias[: 16 - live] = -100
    model, plan = pruned(dense, x)
    assert model[0].out_channels == 8
    assert set(range(16 - live, 16)) <= set(plan.kept["0.weight"][0])
    assert error(model, dense, x) < 1e-4


def test_result_does_not_depend_on_batching_order_or_spilling(monkeypatch, tmp_path):
    dense, x = Residual(norm=False), torch.randn(64, 3, 6, 6)
    first, plan = pruned(dense, x, batch_size=16, samples=50)
    monkeypatch.setattr(store, "CPU_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    second, same_plan = pruned(dense, x[:50].flip(0), batch_size=7)
    assert plan.kept == same_plan.kept
    assert_same_weights(first, second, 1e-4)
    assert not os.listdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(TrainingError, match="TMPDIR"):
        pruned(dense, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b, self.out = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 2)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.out(self.b(self.a(self.stem(x).relu()).relu()).relu())


def test_tied_weights_are_cut_but_not_refitted():
    dense, x = Tied(), torch.randn(200, 4)
    model, plan = pruned(dense, x, batch_size=100)
    assert model.a.weight is model.b.weight
    assert torch.equal(model.a.weight, merely_cut(dense, plan).a.weight)
    assert error(model, dense, x) < error(merely_cut(dense, plan), dense, x)


@pytest.mark.parametrize("normed", [False, True])
def test_computed_weights_guide_the_choice(normed):
    consumer = weight_norm(nn.Linear(16, 3)) if normed else Functional((3, 16), lambda x, w: F.linear(x, w.tanh()))
    dense, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), consumer), torch.randn(200, 4)
    with torch.no_grad():
        dense[0].bias[::2] = -100
    if prunekit.trace(dense, x[:1]).groups[0].frozen_because:
        with pytest.raises(BudgetError, match="nothing is prunable"):
            pruned(dense, x)
        return
    model, plan = pruned(dense, x, batch_size=100)
    assert plan.kept["0.weight"][0] == list(range(1, 16, 2))
    assert error(model, dense, x) < 1e-4


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.out, self.aux = with_copies(nn.Linear(6, 16)), nn.Linear(16, 2), nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x).relu()
        return (self.out(x), self.aux(x)) if self.training else self.out(x)


def test_a_head_that_only_trains_is_refitted_too():
    dense, x = Auxiliary(), torch.randn(400, 6)
    model, _ = pruned(dense, x, batch_size=100)
    torch.testing.assert_close(model(x), dense(x), atol=2e-3, rtol=0)


class Proposals(nn.Module):
    """Its head reads the rows that it scores highest, as an R-CNN's does."""

    def __init__(self):
        super().__init__()
        self.hidden, self.score = nn.Linear(6, 32), nn.Linear(32, 1)
        self.head = nn.Sequential(with_copies(nn.Linear(6, 16)), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        scores = self.score(self.hidden(x).relu())
        return scores, self.head(x.flatten(0, 1)[scores.flatten().topk(len(x) * 3).indices])


def test_rows_that_the_model_picks_are_not_matched_with_the_dense_models():
    dense, x = Proposals(), torch.randn(200, 10, 6)
    model, _ = pruned(dense, x, batch_size=50)
    assert error(model.head, dense.head, x) < 0.01


@pytest.mark.parametrize("kind", ["flattened", "strided"])
def test_a_very_wide_layer_is_reconstructed_by_channel(kind, monkeypatch):
    monkeypatch.setattr(regressions, "WIDEST", 20)
    (first, *rest), shape = CONSUMERS[kind]()
    dense, x = nn.Sequential(with_copies(first), nn.ReLU(), *rest), torch.randn(64, *shape)
    assert error(pruned(dense, x)[0], dense, torch.randn_like(x)) < 0.005


def test_a_layer_whose_refit_cannot_fit_into_memory_is_refused_before_the_work():
    model, x = nn.Sequential(nn.Linear(1, 400_000), nn.ReLU(), nn.Linear(400_000, 1)), torch.randn(2, 1)
    with pytest.raises(UnsupportedError, match=r"'2' has 400,000 inputs, so its refit needs 5,120.0 GB.*exclude"):
        LassoPruner(model, x, prune_ratio=0.5).prune([x], progress=False)
    assert model[2].in_features == 400_000


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"prune_ratio": 0.3}, [11, 16, 22]),
        ({"prune_ratio": 0.3, "round_to": 4}, [8, 16, 20]),
        ({"prune_ratio": 0.99}, [1, 1, 1]),
        ({"prune_ratio": 0.9, "round_to": 8}, [8, 8, 8]),
        ({"prune_ratio": 0.5, "exclude": ["top"]}, [16, 12, 32]),
    ],
)
def test_widths_follow_the_ratio(options, widths):
    model, _ = pruned(Residual(), torch.randn(16, 3, 6, 6), **options)
    assert [block[0].out_channels for block in (model.stem, model.a, model.top)] == widths


@pytest.mark.parametrize(("resource", "field"), [("flops", "macs"), ("params", "params")])
def test_keep_meets_its_budget(resource, field):
    dense, x = Residual(), torch.randn(16, 3, 6, 6)
    model, _ = pruned(dense, x, prune_ratio=None, keep=0.4, resource=resource)
    assert 0.37 < getattr(prunekit.count(model, x), field) / getattr(prunekit.count(dense, x), field) <= 0.4


@pytest.mark.slow
def test_ssd300_comes_to_the_published_flops():
    net = torchvision.models.detection.ssd300_vgg16(num_classes=21, weights_backbone=None)
    x = [torch.rand(3, 300, 300)]
    dense = prunekit.count(net, x).macs
    for exclude, shares in ((["head.*"], (67.65, 53.98, 42.07, 31.98)), ([], (64.36, 49.52, 36.76, 26.12))):
        analysis = prunekit.trace(net, x, exclude=exclude)
        for ratio, share in zip((0.2, 0.3, 0.4, 0.5), shares, strict=True):
            counts = LassoOptions(ratio, round_to=1).counts(analysis)
            assert 100 * analysis.share("flops", counts) == pytest.approx(share, abs=0.02)
    assert dense == pytest.approx(31.37e9, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, ConfigError, "either prune_ratio"),
        ({"prune_ratio": 0.5, "keep": 0.5}, ConfigError, "not both"),
        ({"prune_ratio": 0}, ConfigError, "above 0"),
        ({"prune_ratio": 1}, ConfigError, "below 1"),
        ({"prune_ratio": 30}, ConfigError, "write 0.3"),
        ({"keep": 0.5, "samples": 0}, ConfigError, "samples"),
        ({"keep": 0.5, "positions": 2.5}, ConfigError, "positions"),
        ({"keep": 0.01}, BudgetError, "cannot be reached"),
        ({"prune_ratio": 0.5, "round_to": 16}, BudgetError, "Lower round_to"),
        ({"prune_ratio": 0.5, "exclude": ["2"]}, BudgetError, "'0' is excluded"),
    ],
)
def test_bad_options_are_explained(options, kind, message):
    with pytest.raises(kind, match=message):
        LassoPruner(pair(), torch.zeros(1, 8, 8, 8), **options)


def test_bad_data_leaves_the_model_whole():
    model, x = pair(), torch.randn(4, 8, 8, 8)
    dense, pruner = copy.deepcopy(model), LassoPruner(model, x, prune_ratio=0.5)
    for inputs, kind, message in (
        ([], DataError, "no batch"),
        (iter(lambda: x * math.nan, None), DataError, "NaN"),
        ([x[:, :5]], TraceError, "what the model is called with"),
        ([x.sign() * 3e38], TrainingError, "NaN or infinite"),
    ):
        with pytest.raises(kind, match=message):
            pruner.prune(inputs, progress=False)
        assert_same_weights(model, dense, 0)


def test_a_nan_batch_is_left_out_and_counted():
    dense, x = pair(), torch.randn(48, 8, 8, 8)
    with pytest.warns(PrunekitWarning, match="1 batch"):
        model, _ = pruned(dense, torch.cat([x[:16], x[:16] * math.nan, x[16:]]))
    assert_same_weights(model, pruned(dense, x)[0], 0)


def test_optimizer_follows_and_a_second_call_does_nothing(capsys):
    model, x = pair().to(memory_format=torch.channels_last), torch.randn(16, 8, 8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    pruner = LassoPruner(model, x, prune_ratio=0.5)
    plan = pruner.prune([x], optimizer)
    assert "LASSO pruning" in capsys.readouterr().err
    assert optimizer.state[model[2].weight]["exp_avg"].shape == (12, 8, 3, 3)
    assert model[2].weight.is_contiguous(memory_format=torch.channels_last)
    assert pruner.prune([x]).kept == plan.kept


@pytest.mark.gpu
def test_cuda_reconstructs_as_well():
    dense, x = pair().cuda(), torch.randn(128, 8, 8, 8, device="cuda")
    with_copies(dense[0])
    assert error(pruned(dense, x)[0], dense, x) < 0.01
