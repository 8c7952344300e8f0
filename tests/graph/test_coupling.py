import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torchvision.models import SwinTransformer
from torchvision.ops import FrozenBatchNorm2d, roi_align

import prunekit
from prunekit.graph import rule
from prunekit.graph.op import RULES
from tests.oracles import assert_equals_twin, leftovers, randomized, torch_macs

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class Around(nn.Module):
    """A prunable layer, then `first`, the code under test, and `last`."""

    def __init__(self, between, width=16, last=None, **parts):
        super().__init__()
        self.stem, self.first, self.last = conv(3, 32, 3), conv(32, 16, 3), last or conv(width, 4)
        self.between = between
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.between(self, F.relu(self.first(F.relu(self.stem(x))))))


def pruned_like_its_twin(model, keep=0.4):
    dense = copy.deepcopy(randomized(model))
    plan = prunekit.prune(model, X, keep=keep, round_to=1)
    assert_equals_twin(model, dense, plan, X)
    assert torch_macs(model, X) <= keep * torch_macs(dense, X)
    return plan


def reason(model, name="first"):
    return next(group.frozen_because for group in prunekit.trace(model, X).groups if group.name == name)


def shuffled(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def written_into_zeros(m, x):
    out = torch.zeros(x.shape)
    out[:, :, :3] = x[:, :, :3]
    return out


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * x.sigmoid()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


PRUNED = {
    "cat with itself": lambda: Around(lambda m, x: torch.cat([x, x], 1), 32),
    "cat of branches": lambda: Around(lambda m, x: torch.cat([x, m.side(x)], dim=1), 24, side=conv(16, 8)),
    "chunk": lambda: Around(lambda m, x: torch.mul(*x.chunk(2, 1)), 8),
    "cat then chunk": lambda: Around(lambda m, x: sum(torch.cat([x, m.side(x)], 1).chunk(2, 1)), side=conv(16, 16)),
    "shuffle": lambda: Around(lambda m, x: shuffled(x)),
    "shuffle layer": lambda: Around(lambda m, x: m.op(x), op=nn.ChannelShuffle(2)),
    "slice from a fixed start": lambda: Around(lambda m, x: x[:, 2:], 14),
    "slice to the end": lambda: Around(lambda m, x: x[:, :16]),
    "grouped": lambda: Around(lambda m, x: m.op(x), op=conv(16, 16, 3, groups=4)),
    "multiplier": lambda: Around(lambda m, x: m.op(x), 32, op=conv(16, 32, 3, groups=16)),
    "transposed": lambda: Around(lambda m, x: m.op(x), 12, op=nn.ConvTranspose2d(16, 12, 2, 2)),
    "grouped transposed": lambda: Around(lambda m, x: m.op(x), 8, op=nn.ConvTranspose2d(16, 8, 2, 2, groups=8)),
    "1-D": lambda: Around(lambda m, x: m.op(x.flatten(2))[..., None], 8, op=nn.Conv1d(16, 8, 3)),
    "3-D": lambda: Around(lambda m, x: m.op(x[:, :, None])[:, :, 0], 8, op=nn.Conv3d(16, 8, 1)),
    "group norm": lambda: Around(lambda m, x: m.op(x), op=nn.GroupNorm(8, 16)),
    "instance norm": lambda: Around(lambda m, x: m.op(x), op=nn.InstanceNorm2d(16, affine=True)),
    "frozen batch norm": lambda: Around(lambda m, x: m.op(x), op=FrozenBatchNorm2d(16)),
    "prelu": lambda: Around(lambda m, x: m.op(x), op=nn.PReLU(16)),
    "bare scale": lambda: Around(lambda m, x: m.s.view(1, -1, 1, 1) * F.normalize(x), s=nn.Parameter(torch.ones(16))),
    "gate": lambda: Around(lambda m, x: x * m.op(x.mean((2, 3))).sigmoid()[:, :, None, None], op=nn.Linear(16, 16)),
    "spatial gate": lambda: Around(lambda m, x: x * m.op(x).sigmoid().expand_as(x), op=conv(16, 1)),
    "channels last": lambda: Around(lambda m, x: m.op(x.permute(0, 2, 3, 1)).movedim(3, 1), op=nn.Linear(16, 16)),
    "flatten": lambda: Around(lambda m, x: x.flatten(1), last=nn.Linear(576, 4)),
    "pixel shuffle": lambda: Around(lambda m, x: F.pixel_shuffle(x, 2), 4),
    "functional": lambda: Around(lambda m, x: F.conv2d(x, 2 * m.w), 8, w=nn.Parameter(torch.randn(8, 16, 1, 1))),
    "matrix": lambda: Around(
        lambda m, x: x.mean((2, 3)) @ m.w, last=nn.Linear(8, 4), w=nn.Parameter(torch.randn(16, 8))
    ),
    "written into zeros": lambda: Around(written_into_zeros),
    "roi pooling": lambda: Around(
        lambda m, x: roi_align(x, torch.tensor([[0.0, 0, 0, 4, 4], [0, 1, 1, 5, 5]]), 2).flatten(1),
        last=nn.Linear(64, 4),
    ),
    "custom function": lambda: Around(lambda m, x: Swish.apply(x)),
    "function that returns its input": lambda: Around(lambda m, x: Reversal.apply(x)),
}


@pytest.mark.parametrize("case", PRUNED)
def test_coupled_channels_are_pruned_exactly(case):
    model = PRUNED[case]()
    pruned_like_its_twin(model)
    assert model.first.out_channels < 16


FROZEN = {
    "reshape to a fixed size": (lambda: Around(lambda m, x: x.view(-1, 576), last=nn.Linear(576, 4)), "rehearsal"),
    "width as a number": (lambda: Around(lambda m, x: x / x.shape[1] ** 0.5), "depends on the width"),
    "split by a constant": (lambda: Around(lambda m, x: sum(x.split(8, 1)), 8), "rehearsal"),
    "unequal split": (lambda: Around(lambda m, x: torch.cat(x.split([4, 12], 1)[::-1], 1)), "unequal"),
    "softmax over channels": (lambda: Around(lambda m, x: x.softmax(1)), "softmax"),
    "mean over channels": (lambda: Around(lambda m, x: x.mean(1, keepdim=True), 1), "mean"),
    "roll": (lambda: Around(lambda m, x: x.roll(1, 1)), "roll"),
    "no rule": (lambda: Around(lambda m, x: torch.fft.fft(x, dim=1).real), "no rule"),
    "through numpy": (lambda: Around(lambda m, x: torch.from_numpy(x.detach().numpy())), "numpy"),
    "plain tensor": (lambda: Around(lambda m, x: x * m.t, t=torch.rand(16, 1, 1)), "size is fixed"),
    "spectral norm": (lambda: Around(lambda m, x: m.op(x), op=spectral_norm(conv(16, 16))), ""),
    "torchscript": (lambda: Around(lambda m, x: m.op(x), op=torch.jit.script(conv(16, 16))), "TorchScript"),
    "attention": (lambda: Around(lambda m, x: x @ x), "attention"),
}


@pytest.mark.parametrize("case", FROZEN)
def test_what_cannot_be_followed_is_frozen_with_a_reason_and_the_rest_pruned(case):
    build, words = FROZEN[case]
    model = build()
    assert words in reason(model)
    pruned_like_its_twin(model, keep=0.7)
    assert (model.first.out_channels, model.stem.out_channels < 32) == (16, True)


@pytest.mark.parametrize("case", ["reshape to a fixed size", "roll"])
def test_reason_names_the_users_file_and_line(case):
    model = FROZEN[case][0]()
    assert f"test_coupling.py:{model.between.__code__.co_firstlineno}" in reason(model)


def test_pruning_twice_gives_one_plan_in_dense_indices():
    model = randomized(PRUNED["cat with itself"]())
    dense = copy.deepcopy(model)
    prunekit.prune(model, X, keep=0.6, round_to=1)
    plan = prunekit.prune(model, X, keep=0.5, round_to=1)
    kept = plan.kept["first.weight"][0]
    assert plan.kept["last.weight"][1] == kept + [16 + index for index in kept]
    assert_equals_twin(model, dense, plan, X)


@pytest.mark.parametrize(("case", "size"), [("grouped", 4), ("multiplier", 1)])
def test_grouped_convolution_loses_whole_groups(case, size):
    model = PRUNED[case]()
    pruned_like_its_twin(model)
    assert model.op.groups * size == model.op.in_channels == model.first.out_channels


def test_group_norm_loses_whole_groups():
    model = PRUNED["group norm"]()
    pruned_like_its_twin(model)
    assert 2 * model.op.num_groups == model.op.num_channels == model.first.out_channels


def test_frozen_parameters_are_pruned_and_stay_frozen():
    model = PRUNED["frozen batch norm"]()
    model.stem.requires_grad_(False)
    pruned_like_its_twin(model)
    assert model.stem.out_channels < 32
    assert (model.stem.weight.requires_grad, model.first.weight.requires_grad) == (False, True)


def test_shared_head_makes_one_group_of_all_levels():
    def between(m, x):
        return torch.cat([m.head(level(x)) for level in m.levels], dim=2)

    model = Around(between, 8, levels=nn.ModuleList(conv(16, 12) for _ in range(5)), head=conv(12, 8))
    plan = pruned_like_its_twin(model)
    assert all(plan.kept[f"levels.{level}.weight"][0] == plan.kept["head.weight"][1] for level in range(5))


def test_tied_weights_stay_tied():
    model = Around(lambda m, x: m.b(F.relu(m.a(x))), a=conv(16, 16), b=conv(16, 16))
    model.b.weight = model.a.weight
    pruned_like_its_twin(model)
    assert model.b.weight is model.a.weight
    assert model.b.in_channels == model.a.out_channels < 16


def test_heads_of_one_mode_shrink_with_their_input_and_keep_their_outputs():
    class TwoHeads(Around):
        def forward(self, x):
            x = F.relu(self.first(F.relu(self.stem(x))))
            return self.last(x), (self.auxiliary if self.training else self.only_in_eval)(x)

    model = TwoHeads(None, auxiliary=conv(16, 5), only_in_eval=conv(16, 7))
    pruned_like_its_twin(model)
    assert model.auxiliary.in_channels == model.only_in_eval.in_channels < 16
    assert (model.auxiliary.out_channels, model.only_in_eval.out_channels) == (5, 7)


def test_layer_norm_shrinks_with_its_channels():
    model = randomized(Around(lambda m, x: m.op(x.transpose(1, 3)).transpose(1, 3), op=nn.LayerNorm(16)))
    dense = copy.deepcopy(model)
    kept = prunekit.prune(model, X, keep=0.4, round_to=1).kept["first.weight"][0]
    assert model.op.normalized_shape == (len(kept),)
    assert torch.equal(model.op.weight, dense.op.weight[kept])


def test_group_that_breaks_only_as_a_single_channel_keeps_two():
    model = Around(lambda m, x: F.adaptive_avg_pool2d(x, 1)[0].squeeze().unsqueeze(1).T, last=nn.Linear(16, 4))
    pruned_like_its_twin(model, keep=0.02)
    assert model.first.out_channels >= 2


def test_layer_that_never_runs_keeps_its_possible_inputs_whole():
    model = Around(lambda m, x: m.rare(x) if m.flag else x, rare=conv(16, 16), flag=False)
    pruned_like_its_twin(model, keep=0.7)
    model.flag = True
    assert model(X).shape == (2, 4, 6, 6)


def test_excluded_module_keeps_both_widths():
    model = Around(lambda m, x: m.more(m.act(x)), act=nn.ReLU(), more=conv(16, 16))
    prunekit.prune(model, X, keep=0.8, round_to=1, exclude=["ac?"])
    assert (model.first.out_channels, model.more.out_channels < 16) == (16, True)
    with pytest.raises(prunekit.PrunekitError, match=r"'frist' matches no module.*'first'"):
        prunekit.prune(model, X, exclude=["frist"])


def test_user_can_add_a_rule(monkeypatch):
    model = Around(lambda m, x: torch.fft.fftshift(x, dim=3))
    assert "`fft_fftshift`, which has no rule" in reason(model)
    monkeypatch.setitem(RULES, "fft_fftshift", None)
    rule("fft_fftshift")(lambda op: op.label(op.carry(0, 1, because="is shifted")))
    pruned_like_its_twin(model)
    assert model.first.out_channels < 16


def test_wrong_rule_is_caught_by_the_rehearsal(monkeypatch):
    monkeypatch.setitem(RULES, "flip", lambda op: op.label(op.axes(op.input)))
    assert "rehearsal" in reason(Around(lambda m, x: x.flip(1)))


def test_trace_leaves_the_model_and_the_generator_as_they_were():
    model = Around(lambda m, x: m.drop(m.op(x)), op=nn.BatchNorm2d(16), drop=nn.Dropout())
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prunekit.trace(model, X)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.training
    assert not leftovers(model)


def test_transformer_keeps_its_embedding_and_loses_mlp_channels():
    block = nn.TransformerEncoderLayer(16, 2, 256, dropout=0.0, batch_first=True)
    model = Around(lambda m, x: m.block(x.flatten(2).mT).mT[..., None], block=block)
    assert "attention" in reason(model)
    pruned_like_its_twin(model, keep=0.7)
    assert block.linear1.out_features < 256


def swin():
    return SwinTransformer([2, 2], 16, [1, 1], [2, 4], [2, 2], stochastic_depth_prob=0, num_classes=4)


def test_attention_stays_whole_while_the_mlps_can_meet_the_budget():
    plan = pruned_like_its_twin(swin(), keep=0.8)
    assert all(".mlp." in key for key in plan.kept)


def test_hard_budget_narrows_the_embedding_and_every_head_alike():
    model = swin()
    plan = prunekit.prune(model, X, keep=0.3, round_to=1)
    assert 0.25 < torch_macs(model, X) / torch_macs(swin(), X) <= 0.3
    kept = plan.kept["features.1.0.attn.qkv.weight"]
    within_head = [index for index in kept[0] if index < 8]
    assert kept[0] == [8 * head + index for head in range(3 * 2) for index in within_head]
    assert len(kept[1]) == 2 * len(within_head) < 16
