"""Heads and embeddings as groups, against the twin."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import prunekit
from prunekit.pruning.risky_groups import release_held_groups
from prunekit.surgery.multihead import PrunedMultiheadAttention
from tests.graph import attention_models as models
from tests.graph.attention_models import HEAD_SIZE, HEADS, WIDTH, Transformer
from tests.oracles import assert_equals_twin, flat, kept_twin, randomized, torch_macs, zeroed_twin

X = torch.randn(2, 3, 12, 20, generator=torch.Generator().manual_seed(0))


def heads_of(analysis):
    return [group for group in analysis.groups if group.heads]


def cut(model, analysis, lost):
    """`lost` pairs groups with the numbers of their units that go."""
    analysis.remove(model, np.concatenate([group.first + np.array(units) for group, units in lost]))
    return prunekit.Plan.of(model)


@pytest.mark.parametrize("attention", models.INDEPENDENT_HEADS)
def test_each_block_loses_its_own_heads_and_then_the_embedding_shrinks(attention):
    model = randomized(Transformer(attention))
    dense, analysis = copy.deepcopy(model), prunekit.trace(model, X)
    first, second = heads_of(analysis)
    assert (first.size, first.head_size, first.stride(8), first.frozen_because) == (HEADS, HEAD_SIZE, 1, None)
    plan = cut(model, analysis, [(first, [1]), (second, [0, 1, 3])])
    assert_equals_twin(model, dense, plan, X)
    assert analysis.share("flops") == pytest.approx(torch_macs(model, X) / torch_macs(dense, X))

    release_held_groups(analysis.groups)
    (embedding,) = [group for group in analysis.groups if group.is_embedding and not group.frozen_because]
    plan = cut(model, analysis, [(embedding, [0, 5, 6, 17, 23])])
    assert model.token.shape[2] == model.positions.shape[2] == len(model.blocks[0].scale) == WIDTH - 5
    assert_equals_twin(model, dense, plan, X, twin_of=kept_twin)
    assert analysis.share("flops") == pytest.approx(torch_macs(model, X) / torch_macs(dense, X))


def test_a_head_takes_its_rows_and_columns_along_and_its_size_stays():
    model = Transformer(width=16)  # as many heads as each has channels
    analysis = prunekit.trace(model, X)
    plan = cut(model, analysis, [(heads_of(analysis)[0], [0, 2])])
    channels = [4, 5, 6, 7, 12, 13, 14, 15]
    assert plan.kept["blocks.0.attn.proj.weight"] == {1: channels}
    assert plan.kept["blocks.0.attn.qkv.weight"] == {0: [part + at for part in (0, 16, 32) for at in channels]}
    assert plan.attributes == {"blocks.0.attn.num_heads": 2, "blocks.0.attn.inner_dim": 8}


@pytest.mark.parametrize("attention", models.FIXED_HEADS)
def test_heads_that_the_code_counts_on_stay_with_a_reason_and_the_rest_is_pruned(attention):
    model = randomized(Transformer(attention, depth=1))
    dense = copy.deepcopy(model)
    assert "fails the rehearsal" in heads_of(prunekit.trace(model, X))[0].frozen_because
    plan = prunekit.prune(model, X, keep=0.3)
    assert not plan.attributes
    assert_equals_twin(model, dense, plan, X, twin_of=kept_twin)


def test_heads_that_must_add_up_to_the_embedding_go_with_its_weakest_channels():
    model = randomized(Transformer(models.SizedByInput))
    weak_channels = [1, 4, 9, 10, 15, 22]
    with torch.no_grad():
        model.embed.weight[weak_channels] = model.head.weight[:, weak_channels] = 0
        for block, head in zip(model.blocks, (3, 1), strict=True):
            block.attn.qkv.weight.view(3, HEADS, HEAD_SIZE, WIDTH)[:, head] *= 0.01
            block.attn.qkv.weight[:, weak_channels] *= 0.01
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, X, keep=0.7, min_group_keep=0.75)
    assert plan.kept["embed.weight"][0] == [at for at in range(WIDTH) if at not in weak_channels]
    for block, head in enumerate((3, 1)):
        assert plan.kept[f"blocks.{block}.attn.proj.weight"][1] == [at for at in range(24) if at // HEAD_SIZE != head]
    assert_equals_twin(model, dense, plan, X, twin_of=kept_twin)


@pytest.mark.parametrize(("keep", "is_whole"), [(0.5, True), (0.2, False)])
def test_the_embedding_is_cut_only_where_other_groups_would_starve(keep, is_whole):
    model = Transformer()
    prunekit.prune(model, X, keep=keep)
    assert (model.embed.out_channels == WIDTH) is is_whole
    assert model.blocks[0].attn.num_heads < HEADS


def test_magnitude_takes_the_weakest_head_whatever_round_to_is():
    model = Transformer(depth=1)
    with torch.no_grad():
        model.blocks[0].attn.qkv.weight.view(3, HEADS, HEAD_SIZE, WIDTH)[:, 2] *= 0.1
    plan = prunekit.prune(model, X, keep=0.95, round_to=64)
    assert plan.kept["blocks.0.attn.proj.weight"][1] == [*range(12), *range(18, 24)]


OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 5, "vdim": 7},
    {"add_bias_kv": True, "add_zero_attn": True},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("is_batched", [True, False])
def test_the_subclass_computes_what_torch_does(options, is_batched):
    stock = randomized(nn.MultiheadAttention(12, 3, **options))
    ours = copy.deepcopy(stock)
    ours.__class__ = PrunedMultiheadAttention
    batch = (2,) * is_batched
    q, k, v = (torch.randn(*batch, n, width) for n, width in ((4, 12), (6, stock.kdim), (6, stock.vdim)))
    if is_batched and not stock.batch_first:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    causal = torch.ones(4, 6, dtype=torch.bool).triu(1)
    calls = [
        {},
        {"need_weights": False, "attn_mask": causal, "is_causal": True},
        {"average_attn_weights": False, "attn_mask": torch.randn(6 if is_batched else 3, 4, 6)},
        {"need_weights": False, "attn_mask": causal, "key_padding_mask": (torch.arange(6) > 3).expand(*batch, 6)},
    ]
    for call in calls:
        torch.testing.assert_close(ours(q, k, v, **call), stock(q, k, v, **call))


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.queries, self.head = nn.Linear(20, 16), nn.Embedding(3, 16), nn.Linear(16, 2)
        self.transformer = nn.Transformer(16, 4, 2, 1, 32, dropout=0.0, batch_first=True)

    def forward(self, x):
        padding = torch.arange(12) >= 12 - 3 * torch.arange(len(x))[:, None]
        queries = self.queries.weight.expand(len(x), -1, -1)
        return self.head(self.transformer(self.embed(x[:, 0]), queries, src_key_padding_mask=padding))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_transformer_loses_heads_also_where_inference_takes_its_fused_and_nested_paths():
    model = randomized(EncoderDecoder())
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, X, keep=0.45)
    attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    assert [module.num_heads < 4 for module in attentions] == [True] * 4
    assert model.state_dict().keys() == dense.state_dict().keys()
    assert_equals_twin(model, dense, plan, X)


def test_a_pruned_multihead_attention_is_pruned_again_and_scripted():
    model = randomized(Transformer(models.Stock, depth=1))
    dense = copy.deepcopy(model)
    for heads in (3, 2):
        analysis = prunekit.trace(model, X)
        plan = cut(model, analysis, [(heads_of(analysis)[0], [1])])
        assert model.blocks[0].attn.attention.num_heads == heads
    assert_equals_twin(model, dense, plan, X)
    torch.testing.assert_close(torch.jit.script(model)(X), model(X))


def test_a_users_subclass_of_multihead_attention_keeps_its_class():
    class Own(nn.MultiheadAttention):
        pass

    model = randomized(Transformer(models.Stock, depth=1))
    model.blocks[0].attn.attention.__class__ = Own
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, X, keep=0.3)
    attention = model.blocks[0].attn.attention
    assert type(attention) is Own
    assert attention.num_heads * HEAD_SIZE == attention.embed_dim < WIDTH
    assert_equals_twin(model, dense, plan, X, twin_of=kept_twin)


def test_tracing_a_real_step_leaves_checkpointed_attention_its_gradients():
    model = Transformer(models.Stock, depth=1)
    expected = torch.autograd.grad(model(X).sum(), model.embed.weight)
    with prunekit.graph.Tracer().watch(model):
        loss = checkpoint(model, X, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, model.embed.weight), expected)


QUICK = ("timm ViT", "timm Swin", "timm BEiT", "torchvision ViT")


def head_count(model):
    names = ("num_heads", "num_attention_heads")
    return sum(vars(module).get(name, 0) for module in model.modules() for name in names)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in models.LIBRARY_MODELS],
)
def test_library_models_reach_a_quarter_with_fewer_heads_train_and_reload(name):
    build, x = models.LIBRARY_MODELS[name], torch.randn(2, 3, 32, 32)
    model = build().eval()
    for parameter in model.parameters():  # some start a classifier or a layer scale near zero
        nn.init.normal_(parameter, std=0.2)
    dense = copy.deepcopy(randomized(model))
    plan = prunekit.prune(model, x, keep=0.25, round_to=4)
    assert torch_macs(model, x) <= 0.25 * torch_macs(dense, x)
    assert any(("qkv" in key or "q_proj" in key or "in_proj" in key) and 0 in axes for key, axes in plan.kept.items())
    assert head_count(model) < head_count(dense) or not head_count(dense)
    is_exact = not any("norm" in key or "ln_" in key for key in plan.kept)
    with torch.no_grad():
        expected = flat((zeroed_twin if is_exact else kept_twin)(dense, plan)(x))
        torch.testing.assert_close(flat(model(x)), expected, atol=1e-4, rtol=1e-4)
    flat(model.train()(x))[0].square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    fresh = plan.apply(build())
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(flat(fresh.eval()(x)), flat(model.eval()(x)))
