"""Decoders in plain torch: `addmm` layers, caches, and attention that changes its kernel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import prunekit
from prunekit import AutoPruningCallback, GroupFisherPruningCallback
from prunekit.errors import WiringError
from tests.graph.decoder_models import WIDTH, Decoder, Fused, Grouped, Language, Turned, texts
from tests.modules import fit
from tests.oracles import torch_macs, zeroed_twin


def turned_like(plain):
    model = Decoder(layer=Turned)
    state = {key: x.T if x.ndim == 2 and "blocks" in key else x for key, x in plain.state_dict().items()}
    model.load_state_dict(state)
    return model


def assert_generates_alike(model):
    assert torch.equal(model.generate(ids := texts()), model.generate(ids, use_memory=False))


def test_addmm_layers_are_cut_and_refitted_as_linear_layers_are():
    plain, data = Decoder(), [texts(32) for _ in range(4)]
    turned = turned_like(plain)
    dense = copy.deepcopy(turned)
    plans = [prunekit.prune(model, data[0], keep=0.6, data=data, round_to=1) for model in (plain, turned)]
    assert plans[0].edits == plans[1].edits
    assert {"blocks.0.attention.qkv.weight", "blocks.1.attention.qkv.weight"} & plans[1].kept.keys()
    torch.testing.assert_close(turned(data[0])[0], plain(data[0])[0], atol=1e-3, rtol=1e-3)
    assert torch_macs(turned, data[0]) <= 0.6 * torch_macs(dense, data[0])
    plans[1].apply(dense).load_state_dict(turned.state_dict())
    assert torch.equal(dense(data[0])[0], turned(data[0])[0])


def test_fisher_scores_addmm_layers_sample_by_sample_as_linear_layers():
    plain, ids, scores = Decoder(), texts(), []
    for model in (plain, turned_like(plain)):
        with prunekit.GroupFisherPruner(model, ids, end_step=5, round_to=1) as pruner:
            model(ids)[0].square().mean().backward()
            pruner.after_backward()
            scores.append(dict(pruner.scores))
    assert len(scores[0]) >= 4
    torch.testing.assert_close(*scores, rtol=1e-3, atol=0)


def test_an_addmm_that_adds_more_than_a_bias_freezes_its_channels():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](torch.addmm(self[0](x), x, self[1].weight.T))

    groups = prunekit.trace(Net(nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(3, 4)).groups
    assert "addmm" in groups[0].frozen_because


@pytest.mark.parametrize("attention", [Fused, Grouped])
def test_a_cache_freezes_nothing_and_generation_still_agrees(attention):
    model, ids = Decoder(attention), texts()
    dense, without = copy.deepcopy(model), copy.deepcopy(model)
    without.returns_memory = False
    structure = prunekit.trace(model, ids).graph.structure
    assert [output.kind for output in structure.returned] == ["tokens", *["cache"] * 4]
    plan = prunekit.prune(model, ids, keep=0.5)
    assert plan.kept == prunekit.prune(without, ids, keep=0.5).kept
    assert model.blocks[0].attention.out.in_features < WIDTH == model.head.in_features
    torch.testing.assert_close(model(ids)[0], zeroed_twin(dense, plan)(ids)[0])
    assert_generates_alike(model)


def test_keys_that_come_without_their_values_keep_their_width():
    class Keys(Decoder):
        def forward(self, ids):
            logits, memory = super().forward(ids)
            return logits, memory[1][0]

    first, second = [group for group in prunekit.trace(Keys(), texts()).groups if group.heads]
    assert first.frozen_because is None
    assert "reaches an output" in second.frozen_because


@pytest.mark.parametrize("shows_cache", [pytest.param(True, marks=pytest.mark.slow), False])
def test_attention_by_whose_cache_a_decoder_counts_is_not_removed(shows_cache):
    module = Language(Decoder(returns_memory=shows_cache))
    with torch.no_grad():
        for parameter in module.net.blocks[0].attention.out.parameters():
            parameter.mul_(1e-3)
    callback = AutoPruningCallback(0.75, cuts=("depth",), start_step=0, samples=32)
    fit(module, callback, data=[texts()] * 4, val=DataLoader([texts()], batch_size=None), max_steps=1)
    edits = prunekit.Plan.of(module).edits
    assert edits
    assert all(".mlp" in key for key in edits)
    module.net.returns_memory = True
    assert_generates_alike(module.net)


@pytest.mark.parametrize(("keep", "validates_first"), [(0.6, False), (0.35, False), (0.6, True)])
def test_another_attention_kernel_and_generation_are_no_new_wiring(keep, validates_first):
    module = Language(Decoder(Grouped))
    callback = GroupFisherPruningCallback(keep=keep, round_to=1, interval=1, end_step=2)
    data, val = [texts(padding=2)] * 3 + [texts()], DataLoader([texts()], batch_size=None)
    fit(module, callback, data=data, val=val, max_epochs=1, num_sanity_val_steps=int(validates_first))
    assert min(block.attention.out.in_features for block in module.net.blocks) < WIDTH
    assert torch.equal(*module.generated[-1])


def test_blocks_that_are_dropped_at_random_after_heads_are_cut_are_no_new_wiring():
    class Drops(Language):
        def training_step(self, ids, batch_idx):
            x = self.net.words(ids)
            for block in self.net.blocks[batch_idx == 3 :]:
                x = F.layer_norm(block(x, None, ids != 0)[0], x.shape[-1:])
            return F.cross_entropy(self.net.head(x).flatten(0, 1), ids.flatten())

    module, callback = Drops(Decoder()), GroupFisherPruningCallback(keep=0.5, round_to=1, interval=1, end_step=2)
    assert fit(module, callback, data=[texts()] * 4, max_epochs=1).global_step == 4
    assert module.net.blocks[1].attention.out.in_features < WIDTH


def test_a_kernel_that_mixes_two_blocks_heads_is_a_wiring_error():
    class Shares(Language):
        def training_step(self, ids, batch_idx):
            loss = super().training_step(ids, batch_idx)
            if batch_idx == 3:
                (k, _), (_, v) = self.net(ids)[1]
                loss = loss + F.scaled_dot_product_attention(k[:, :1], k[:, :1], v[:, :1]).mean()
            return loss

    callback = GroupFisherPruningCallback(keep=0.5, round_to=1, interval=1, end_step=2, min_group_keep=0.4)
    with pytest.raises(WiringError):
        fit(Shares(Decoder()), callback, data=[texts()] * 4, max_epochs=1)
