import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit import AutoPruner, AutoPruningCallback
from prunekit.errors import ConfigError, TrainingError
from prunekit.program import Program
from prunekit.pruning.auto import method
from prunekit.pruning.calibration import Calibration
from tests.graph import attention_models, layer_cases
from tests.modules import Classifier, Residual, fit, loader
from tests.oracles import leftovers, randomized
from tests.pruning.lasso.support import assert_same_weights, error, merely_cut, with_copies

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
X = torch.randn(96, 3, 6, 6, generator=torch.Generator().manual_seed(1))


def pruned(dense, x=X, batch_size=32, **options):
    model = copy.deepcopy(dense)
    pruner = AutoPruner(model, x[:1], **{"round_to": 1, **options})
    pruner.prune(x.split(batch_size), progress=False)
    return model, pruner


def fitted_and_held_out(model, x):
    """The samples that the refits see, and the eighth that they do not."""
    with Calibration(model, [Program.of(x)]) as calibration:
        parts = calibration.split(len(x) // 8)
        return [torch.cat([batch.program().tensors()[0] for batch in part]) for part in parts]


@pytest.mark.parametrize("attention", [attention_models.Fused, attention_models.Stock])
@torch.no_grad()
def test_duplicated_channels_and_heads_are_exactly_what_goes(attention):
    dense, x = attention_models.Transformer(attention).eval(), torch.randn(128, 3, 12, 20)
    with_copies(dense.blocks[0].mlp[1])
    for tensor in dense.blocks[1].attn.parameters():
        if len(tensor) == 3 * attention_models.WIDTH:
            by_head = tensor.unflatten(0, (3, attention_models.HEADS, -1))
            by_head[:, 2] = by_head[:, 0]
    analysis = prunekit.trace(dense, x[:1])
    lost = [
        32 * group.name.startswith("blocks.0.mlp") + group.name.startswith("blocks.1.attn") for group in analysis.groups
    ]
    model, pruner = pruned(dense, x, keep=analysis.share("flops", analysis.counts() - lost) + 1e-9)

    assert (analysis.counts() - pruner.analysis.counts()).tolist() == lost
    assert sorted(channel % 32 for channel in pruner.plan.kept["blocks.0.mlp.1.weight"][0]) == list(range(32))
    assert error(model, dense, torch.randn(16, 3, 12, 20)) < 1e-3
    assert pruner.moved < 1e-2


def test_duplicated_channels_go_through_batch_norm_and_a_residual_add():
    dense = randomized(Residual()).eval()
    for layer in dense.a:
        for tensor in (tensor.data for tensor in layer.state_dict(keep_vars=True).values() if tensor.ndim):
            tensor[12:] = tensor[:12]
    torch.optim.swa_utils.update_bn([X], dense)  # or some channels never pass their ReLU, and cost nothing either
    analysis = prunekit.trace(dense, X[:1])
    model, _ = pruned(dense, keep=analysis.share("flops", analysis.counts() - [0, 12, 0, 0]) + 1e-9)
    assert [model.stem[0].out_channels, model.a[0].out_channels, model.top[0].out_channels] == [16, 12, 32]
    assert error(model, dense, torch.randn(16, 3, 6, 6)) < 1e-3


class Branches(nn.Module):
    """Two branches of one cost. The stream is scaled, transposed and added to, as in ConvNeXt."""

    def __init__(self, scales=(1.0, 1.0)):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 6)) for _ in scales)
        self.scales = nn.Parameter(torch.tensor(scales)[:, None, None] * (torch.rand(6, 1) + 0.5))

    def forward(self, x):
        for block, scale in zip(self.blocks, self.scales, strict=True):
            x = x + block(x.mT).permute(0, 2, 1) * scale
        return x


def test_a_group_that_the_outputs_hardly_feel_gives_up_more():
    for scales in ((1.0, 0.03), (0.03, 1.0)):
        model, _ = pruned(Branches(scales), 3 * torch.randn(64, 6, 20), cuts=["width"])
        weak, strong = (model.blocks[scales.index(scale)][0].out_features for scale in (0.03, 1.0))
        assert weak + 12 <= strong


@torch.no_grad()
def test_a_branch_is_fitted_to_the_dense_stream_less_the_pruned_one():
    dense, x = Branches(), 3 * torch.randn(144, 6, 20)
    model, _ = pruned(dense, x, min_group_keep=0.4)
    x = fitted_and_held_out(dense, x)[0]
    stream = x + model.blocks[0](x.mT).mT * model.scales[0]
    hidden = F.pad(model.blocks[1][:2](stream.mT).flatten(0, 1), (0, 1), value=1)
    target = ((dense(x) - stream) / model.scales[1]).mT.flatten(0, 1)
    best = hidden @ torch.linalg.lstsq(hidden, target).solution
    assert (model.blocks[1](stream.mT).flatten(0, 1) - best).norm() < 0.02 * best.norm()


@torch.no_grad()
def test_the_closing_line_says_how_far_the_outputs_moved(caplog):
    dense, x = randomized(Residual()).eval(), torch.randn(128, 3, 6, 6)
    model = copy.deepcopy(dense)
    plan = prunekit.prune(model, x[:1], keep=0.3, data=iter(x.split(20)), round_to=2)
    held_out = fitted_and_held_out(dense, x)[1]
    expected, found = dense(held_out), model(held_out)
    same = (found.argmax(1) == expected.argmax(1)).float().mean()
    moved = (found - expected).norm() / (expected - expected.mean()).norm()
    share = prunekit.count(model, x[:1]).flops / prunekit.count(dense, x[:1]).flops
    assert 0.28 < share <= 0.3
    assert caplog.messages[-1] == (
        f"the model keeps {share:.1%} of its FLOPs and {same:.0%} of its held-out predictions; "
        f"its outputs moved by {moved:.1%} of their spread."
    )
    assert error(model, dense, X) < error(merely_cut(dense, plan), dense, X) / 3
    assert not leftovers(model)


@torch.no_grad()
def test_training_mode_agrees_with_the_refit(monkeypatch):
    dense = randomized(Residual())
    for _ in range(60):
        dense(X[:32])
    aligned, _ = pruned(dense, keep=0.15)
    monkeypatch.setattr(method, "align_norms", lambda *args: None)
    plain, _ = pruned(dense, keep=0.15)
    assert error(aligned, plain, X) < 1e-5
    gaps = [
        (model.eval()(X) - model.train()(X) - dense.eval()(X) + copy.deepcopy(dense).train()(X)).norm()
        for model in (aligned, plain)
    ]
    assert gaps[0] < gaps[1] / 2


def test_excluded_layers_keep_their_weights_and_groups_their_least_share():
    dense = Residual(norm=False)
    model, pruner = pruned(dense, keep=0.7, exclude=["fc"], min_group_keep=0.7)
    assert_same_weights(model.fc, dense.fc, 0)
    assert (pruner.analysis.counts() >= 0.7 * pruner.analysis.full_counts()).all()
    assert 0.66 < pruner.share() <= 0.7


def test_bad_input_is_named_and_leaves_the_model_as_it_was():
    model = Residual()
    model.b[0].weight.data[0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TrainingError, match="NaN or infinite"):
        prunekit.prune(model, X[:1], data=X.split(32))
    torch.testing.assert_close(model.state_dict(), before, equal_nan=True, atol=0, rtol=0)
    with pytest.raises(ConfigError, match="not both"):
        prunekit.prune(Residual(), X[:1], data=[X], importance=lambda model, analysis: None)
    with pytest.raises(ConfigError, match="samples"):
        AutoPruningCallback(samples=0)


def test_the_callback_gives_the_plain_pruner_s_model():
    dense, data = Residual(norm=False), loader(16, 48)
    module, callback = Classifier(copy.deepcopy(dense), lr=0), AutoPruningCallback(round_to=1)
    fit(module, callback, data=data, max_steps=2)
    model, pruner = pruned(dense, data.dataset.tensors[0], 16)
    assert_same_weights(module.net, model, 1e-5)
    assert callback.moved == pytest.approx(pruner.moved, rel=1e-3)


@pytest.mark.parametrize("samples", [1, 5])
def test_a_few_samples_are_enough_to_meet_the_budget(samples):
    model, pruner = pruned(Residual(), X[:samples], 4)
    assert pruner.share() <= 0.5
    assert model.eval()(X).isfinite().all()


QUICK = ("deformable", "lstm's last state", "weight norm", "layer norm by hand")


COPYABLE = [case for case in layer_cases.CASES if case not in ("weight norm as a hook", "weight norm in a gru")]


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in COPYABLE])
def test_every_kind_of_layer_ends_no_further_off_than_the_bare_cut(case):
    dense, x = layer_cases.built(case).eval(), torch.randn(96, *layer_cases.X.shape[1:])
    model, pruner = pruned(dense, x[:64], keep=0.7)
    assert pruner.share() <= 0.7
    assert error(model, dense, x[64:]) <= 1.05 * error(merely_cut(dense, pruner.plan), dense, x[64:])


def test_a_step_that_runs_only_on_the_training_path():
    class WithExtras(Residual):
        def forward(self, x):
            return {"logits": super().forward(x)} if self.training else super().forward(x)

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.last(self.net(batch[0])["logits"]), batch[1])

    module, callback = Module(WithExtras()), AutoPruningCallback(round_to=1)
    module.last = nn.Linear(4, 4)
    fit(module, callback, max_steps=2)
    assert callback.history[0][1] <= 0.5


def test_autocast_and_inference_mode_around_the_call_change_nothing():
    dense = Residual()
    model, expected = copy.deepcopy(dense), pruned(dense, X[:32])[0]
    pruner = AutoPruner(model, X[:1], round_to=1)
    with torch.inference_mode(), torch.autocast("cpu"):
        pruner.prune([X[:32].clone()], progress=False)
    assert_same_weights(model, expected)


def test_a_loader_of_one_item_lists_gives_the_model_that_its_inputs_do():
    dense = randomized(Residual()).eval()
    expected, _ = pruned(dense)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X), batch_size=32)
    prunekit.prune(dense, X[:1], round_to=1, data=loader)
    assert_same_weights(dense, expected)


def test_calibration_data_may_be_bare_inputs_and_another_form_is_refused():
    def run(data):
        torch.manual_seed(0)
        fit(module := Classifier(), AutoPruningCallback(calibration_data=data), max_steps=1)
        return module

    batches = list(X[:32].split(16))
    assert_same_weights(run(batches), run([(x, torch.zeros(16).long()) for x in batches]))
    with pytest.raises(ConfigError, match=r"calibration_data.*batch\[0\] is a tensor with 4 axes"):
        run([{"image": x} for x in batches])


def test_no_figure_is_given_for_how_far_the_outputs_moved_if_no_sample_is_held_out():
    assert pruned(Residual().eval(), X[:7])[1].moved is None


def test_copies_go_first_from_a_layer_with_very_many_outputs():
    dense = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1100))
    with_copies(dense[0])
    model, pruner = pruned(dense, x := torch.randn(256, 12), keep=0.5)
    assert sorted(channel % 8 for channel in pruner.plan.kept["0.weight"][0]) == list(range(8))
    assert error(model, dense, x) < 1e-3


def test_cudnn_does_not_tune_for_trial_shapes_and_tunes_again_afterwards(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with Calibration(Residual(), [Program.of(X[:4])]):
        assert not torch.backends.cudnn.benchmark
    fit(Classifier(), AutoPruningCallback(start_step=0, samples=8), max_steps=1, benchmark=True)
    assert torch.backends.cudnn.benchmark
