"""Removed branches, merged tokens and a lower resolution: what is found, what is chosen, and what it computes."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit import AutoPruner, Plan, count, load_pruned, prune
from prunekit.errors import BudgetError, CheckpointError, ConfigError
from prunekit.pruning.allocation import Options, allocate
from prunekit.surgery.merging import merge_tokens
from tests.residual import CASES, Transformer, conv_net, images

EXAMPLE, TEST = images(1), images(32, seed=9)


def sites_of(model, kind, example=EXAMPLE, **options):
    analysis = AutoPruner(model, example, keep=1, cuts=("width", kind), **options).analysis
    return analysis, {site.name: index for index, site in enumerate(analysis.sites.sites)}


def cut_at(model, analysis, levels):
    wanted = np.zeros_like(analysis.levels)
    wanted[list(levels)] = list(levels.values())
    analysis.remove(model, np.zeros(0, int), levels=wanted)


def pruned(kind):
    build, keep = CASES[kind]
    model = build()
    return model, prune(model, EXAMPLE, keep=keep, data=images().split(16), cuts=(kind,))


@pytest.mark.parametrize(
    ("build", "name", "last_layer"),
    [
        (lambda: conv_net(idle=()), "1.2", "1.2.second"),
        (Transformer, "blocks.1.attention", "blocks.1.attention.out_proj"),
        (Transformer, "blocks.1.mlp", "blocks.1.mlp.2"),
        (lambda: Transformer(is_pre_norm=False), "blocks.0.attention", "blocks.0.attention.out_proj"),
        (lambda: Transformer(is_pre_norm=False), "blocks.2.mlp", "blocks.2.mlp.2"),
    ],
)
def test_a_removed_branch_equals_its_zeroed_twin_and_its_layers_do_not_run(build, name, last_layer):
    model, twin = build(), build()
    for parameter in twin.get_submodule(last_layer).parameters():
        parameter.detach().zero_()
    analysis, sites = sites_of(model, "depth")
    cut_at(model, analysis, {sites[name]: 1})
    torch.testing.assert_close(model(TEST), twin(TEST))
    assert not torch.allclose(model(TEST), build()(TEST), atol=1e-4)
    cost = count(model, EXAMPLE)
    assert cost.flops == round(analysis.cost("flops")) < count(twin, EXAMPLE).flops
    assert cost.params == round(analysis.cost("params"))


def test_a_branch_of_torchs_own_encoder_layer_goes_although_its_fast_path_calls_no_module():
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        return nn.Sequential(nn.Linear(4, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 3)).eval()

    model, twin, x = build(), build(), torch.randn(3, 5, 4)
    analysis, sites = sites_of(model, "depth", x[:1])
    cut_at(model, analysis, {sites["1.layers.0.self_attn"]: 1, sites["1.layers.1.linear1"]: 1})
    for path in ("1.layers.0.self_attn.out_proj", "1.layers.1.linear2"):
        for parameter in twin.get_submodule(path).parameters():
            parameter.detach().zero_()
    with torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))


@pytest.mark.parametrize("idle", [(0, 3), (1, 2)])
def test_blocks_that_add_nothing_go_first(idle):
    model = conv_net(idle)
    prune(model, EXAMPLE, keep=0.53, data=images().split(16))
    assert tuple(position for position, block in enumerate(model[1]) if isinstance(block, nn.Identity)) == idle
    torch.testing.assert_close(model(TEST), conv_net(idle)(TEST), atol=1e-3, rtol=0)


def test_width_alone_keeps_every_key_and_the_default_is_no_worse():
    errors = {}
    for cuts in (("width",), ("width", "depth", "tokens")):
        model = Transformer()
        prune(model, EXAMPLE, keep=0.6, data=images(192).split(16), cuts=cuts)
        assert (model.state_dict().keys() == Transformer().state_dict().keys()) == (cuts == ("width",))
        errors[cuts] = (model(TEST) - Transformer()(TEST)).norm()
    assert errors["width", "depth", "tokens"] < errors["width",]


@pytest.mark.parametrize(("tokens", "special", "parts"), [(17, 1, 32), (20, 0, 10), (24, 3, 20)])
def test_merging_equals_a_hand_written_loop(tokens, special, parts):
    x = torch.randn(3, tokens, 8)
    for sample, merged in zip(x, merge_tokens(x, special, parts), strict=True):
        rest = sample[special:]
        centred, pairs = rest - rest.mean(0), []
        for even in range(0, len(rest), 2):
            alike = {odd: -float((rest[even] - rest[odd]).norm()) for odd in range(1, len(rest), 2)}
            pairs.append((max(alike.values()), even, max(alike, key=alike.get)))
        sets = {position: [position] for position in range(len(rest))}
        for _, even, odd in sorted(pairs, reverse=True)[: len(rest) * parts // 64]:
            sets[odd] += sets.pop(even)
        averages = [(centred[own].mean(0), centred[own].norm(dim=1).mean()) for own in sets.values()]
        wanted = rest.mean(0) + torch.stack([average / average.norm() * length for average, length in averages])
        assert torch.equal(merged[:special], sample[:special])
        torch.testing.assert_close(merged[special:].sort(0).values, wanted.sort(0).values)


def test_class_and_register_tokens_stay_and_the_cost_of_merges_is_exact():
    model = Transformer(registers=3)
    analysis, sites = sites_of(model, "tokens")
    cut_at(model, analysis, {sites["blocks.0"]: 2, sites["blocks.2"]: 10})
    seen = []
    for block in model.blocks:
        block.norm1.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(TEST)
    assert [x.shape[1] for x in seen] == [4 + 48, 4 + 48, 4 + 24]
    assert torch.equal(seen[0][:, :4], model.special.expand(len(TEST), -1, -1))
    assert count(model, EXAMPLE).flops == round(analysis.cost("flops"))


def test_tokens_merge_behind_an_excluded_first_block():
    analysis, sites = sites_of(Transformer(), "tokens", exclude=["blocks.0"])
    assert list(sites) == ["blocks.1", "blocks.2"]
    assert [site.sizes for site in analysis.sites.sites] == [[66, 2]] * 2


class ReturnsTokens(Transformer):
    def forward(self, x):
        return self.head(self.blocks(self.tokens(x)))


class ReadsOnePatch(Transformer):
    def forward(self, x):
        return self.head(self.blocks(self.tokens(x))[:, 7])


class AddsPositionsAgain(Transformer):
    def forward(self, x):
        x = self.blocks[0](self.tokens(x))
        return self.head(self.blocks[1:](x + F.pad(self.positions, (0, 0, 2, 0)))[:, 0])


@pytest.mark.parametrize(("build", "reason"), [(ReturnsTokens, "needs all its tokens"), (ReadsOnePatch, "order")])
def test_a_model_whose_tokens_matter_is_passed_over_with_a_reason(build, reason):
    with pytest.raises(BudgetError, match=reason):
        AutoPruner(build(), EXAMPLE, cuts=("tokens",))


def test_tokens_merge_only_behind_the_last_use_of_their_positions():
    assert list(sites_of(AddsPositionsAgain(), "tokens")[1]) == ["blocks.1", "blocks.2"]


class PoolsByAttention(Transformer):
    def __init__(self):
        super().__init__()
        self.query, self.pool = nn.Parameter(torch.randn(1, 1, 16)), nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        x = self.blocks(self.tokens(x))
        return self.head(self.pool(self.query.expand(len(x), -1, -1), x, x)[0][:, 0])


def test_tokens_merge_ahead_of_a_pooling_by_attention_and_cost_no_more_than_their_price():
    analysis, sites = sites_of(model := PoolsByAttention().eval(), "tokens")
    cut_at(model, analysis, {sites["blocks.1"]: 10})
    assert 0.9 < count(model, EXAMPLE).flops / analysis.cost("flops") <= 1


def test_a_model_that_checks_its_inputs_range_has_its_sites():
    class Checking(Transformer):
        def forward(self, x):
            assert 0 <= x.min() <= x.max() <= 1
            return super().forward(x)

    for kind in ("depth", "tokens"):
        assert sites_of(Checking(), kind, EXAMPLE.sigmoid())[1] == sites_of(Transformer(), kind)[1]


def test_a_branch_stays_if_a_parameter_outside_it_would_get_no_gradient():
    class Shifted(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x + shift)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.plain, self.shifted, self.head = (
                nn.Linear(4, 8),
                nn.Linear(8, 8),
                Shifted(8, 8),
                nn.Linear(8, 2),
            )
            self.shift = nn.Parameter(torch.ones(8))

        def forward(self, x):
            x = self.stem(x)
            x = x + self.plain(x)
            return self.head(x + self.shifted(x, self.shift))

    assert list(sites_of(Net(), "depth", torch.ones(2, 4))[1]) == ["plain"]


def test_a_single_token_is_left_as_it_is():
    assert torch.equal(merge_tokens(x := torch.randn(2, 2, 8), 1, 32), x)


@pytest.mark.parametrize(("kind", "site"), [("tokens", "blocks.1"), ("resolution", "0")])
def test_a_cut_model_does_not_run_what_was_compiled_for_the_dense_one(kind, site):
    model, dense = CASES[kind][0](), CASES[kind][0]()
    analysis, sites = sites_of(model, kind)
    compiled = torch.compile(model, backend="eager")
    compiled(TEST)
    cut_at(model, analysis, {sites[site]: 2})
    assert not torch.equal(model(TEST), dense(TEST))
    assert torch.equal(compiled(TEST), model(TEST))
    assert torch.equal(torch.compile(dense, backend="eager")(TEST), dense(TEST))


def test_dense_weights_load_into_a_block_that_went_in_two_halves(tmp_path):
    model = Transformer()
    for name in ("blocks.1.mlp", "blocks.1"):
        analysis, sites = sites_of(model, "depth")
        cut_at(model, analysis, {sites[name]: 1})
    torch.save(Transformer().state_dict(), tmp_path / "dense.pt")
    assert torch.equal(load_pruned(model, tmp_path / "dense.pt")(TEST), Transformer()(TEST))


def test_a_lower_resolution_is_a_resize_inside_the_model():
    model = conv_net()
    analysis, _ = sites_of(model, "resolution")
    cut_at(model, analysis, {0: analysis.sites.sites[0].sizes.index(12)})
    torch.testing.assert_close(model(TEST), conv_net()(F.interpolate(TEST, 12, mode="bicubic")))
    assert count(model, EXAMPLE).flops == round(analysis.cost("flops"))


def test_a_resize_of_an_odd_height_has_a_small_buffer():
    model, x = conv_net(), torch.randn(1, 3, 299, 8)
    analysis, _ = sites_of(model, "resolution", x)
    cut_at(model, analysis, {0: analysis.sites.sites[0].sizes.index(288)})
    assert model[0](x).shape[2] == 288
    assert model[0].prunekit_resized.numel() < 1000


def test_resolution_is_cut_only_where_it_is_named():
    plan = prune(conv_net(idle=()), EXAMPLE, keep=0.5, data=images().split(16))
    assert not any("resized" in key for key in plan.edits)


def test_an_excluded_branch_stays():
    assert list(sites_of(conv_net(), "depth", exclude=["1.1.first"])[1]) == ["1.0", "1.2", "1.3"]


@pytest.mark.parametrize("seed", range(3))
def test_allocation_over_all_kinds_is_within_a_twentieth_of_exhaustive_search(seed):
    analysis = AutoPruner(conv_net(), EXAMPLE, cuts=("width", "depth", "resolution")).analysis
    generator, counts = np.random.default_rng(seed), analysis.counts()
    values = {index: [16, 8] for index, group in enumerate(analysis.groups) if not group.freeze_reason}
    values |= {
        len(counts) + index: range(min(highest, 2) + 1) for index, highest in enumerate(analysis.sites.highest())
    }
    options = {
        key: Options(np.array(own), np.cumsum([0, *generator.random(len(own) - 1)])) for key, own in values.items()
    }
    start, cost = np.append(counts, analysis.levels), analysis.cost_function("flops")

    def loss(choice):
        return sum(own.losses[list(own.counts).index(choice[key])] for key, own in options.items())

    every = np.tile(start, (np.prod([len(own) for own in values.values()]), 1))
    every[:, list(values)] = list(itertools.product(*values.values()))
    limit = 0.3 * cost(start)
    found = allocate(options, start, cost, limit)
    assert cost(found) <= limit
    assert loss(found) == pytest.approx(min(loss(choice) for choice in every if cost(choice) <= limit), rel=0.05)


@pytest.mark.parametrize("kind", CASES)
def test_a_cut_model_meets_its_budget_and_copies_pickles_loads_and_is_pruned_again(kind, tmp_path):
    (model, plan), (build, keep) = pruned(kind), CASES[kind]
    assert plan.edits
    assert count(model, EXAMPLE).flops <= keep * count(build(), EXAMPLE).flops
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    torch.save({f"net.{key}": value for key, value in model.state_dict().items()}, tmp_path / "inside.pt")
    plan.save(tmp_path / "plan.json")
    planned = Plan.load(tmp_path / "plan.json").apply(build(seed=3))
    planned.load_state_dict(model.state_dict())
    loaded = [load_pruned(build(seed=3), tmp_path / name) for name in ("bare.pt", "inside.pt")]
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    for other in (pickle.loads(pickle.dumps(model)), planned, *loaded, compiled):
        torch.testing.assert_close(other(TEST), model(TEST))
    with pytest.raises(RuntimeError, match="Unexpected key"):  # no cut goes missing in silence
        build().load_state_dict(model.state_dict())

    before = count(model, EXAMPLE).flops
    prune(model, EXAMPLE, keep=0.8, data=images().split(16), round_to=2)
    assert count(model, EXAMPLE).flops <= 0.8 * before
    torch.save(build().state_dict(), tmp_path / "dense.pt")
    torch.testing.assert_close(load_pruned(model, tmp_path / "dense.pt")(TEST), build()(TEST))


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("suffix", [".onnx", ".pt2", ".safetensors"])
def test_a_cut_model_exports(kind, suffix, tmp_path):
    model, path = pruned(kind)[0], tmp_path / f"model{suffix}"
    prunekit.export(model, images(2), path)
    if suffix == ".onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        found = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: TEST.numpy()})[0])
    else:
        found = (torch.export.load(path).module() if suffix == ".pt2" else load_pruned(CASES[kind][0](), path))(TEST)
    torch.testing.assert_close(found, model(TEST), atol=1e-4, rtol=1e-4)


def test_tokens_that_are_equally_close_do_not_fail_an_exports_check(tmp_path):
    model, angles = Transformer(), torch.arange(64.0)[:, None] * torch.linspace(0.1, 1, 8)
    model.positions.data = torch.cat([angles.sin(), angles.cos()], 1)[None]  # on a blank image, all neighbours tie
    analysis, sites = sites_of(model, "tokens")
    cut_at(model, analysis, {sites["blocks.0"]: 1})
    assert prunekit.export(model, torch.zeros(2, 3, 16, 16), tmp_path / "model.onnx").difference < 1e-4


def test_weights_of_another_model_leave_it_untouched(tmp_path):
    torch.save(pruned("depth")[0].state_dict(), tmp_path / "bare.pt")
    other = conv_net()
    other[4] = nn.Linear(16, 7)
    wanted = other(TEST)
    with pytest.raises(CheckpointError, match="another architecture"):
        load_pruned(other, tmp_path / "bare.pt")
    assert torch.equal(other(TEST), wanted)
    assert Plan.of(other).is_empty


@pytest.mark.parametrize("cuts", [(), ("height",), 3])
def test_unknown_cuts_are_refused(cuts):
    with pytest.raises(ConfigError, match="cuts"):
        AutoPruner(cuts=cuts)


def test_without_data_only_width_is_cut():
    assert not prune(conv_net(), EXAMPLE).edits
    with pytest.raises(ConfigError, match="Give data"):
        prune(conv_net(), EXAMPLE, cuts=("depth",))
