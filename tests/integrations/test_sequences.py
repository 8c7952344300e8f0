"""Models of text and speech from transformers, with their caches and their changing attention kernels."""

import copy
import logging

import pytest
import torch

import prunekit
from benchmarks.zoo.check_fit import CACHES, Trained, assert_generates_alike, check_fit, fit, generated, macs
from benchmarks.zoo.sequence_models import SEQUENCES, to_continue
from prunekit.analysis.rehearsal.sites import find_sites
from prunekit.errors import BudgetError
from prunekit.surgery.edits import set_edits
from tests.graph.attention_models import detr
from tests.oracles import assert_equals_twin, kept_twin, randomized, torch_macs, zeroed_twin

pytestmark = pytest.mark.integrations

DECODERS = ["GPT-2", "Llama", "Qwen2", "T5", "Whisper"]
OPTIONS = {"Qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}}


def built(name, **options):
    """With weights large enough for attention to matter."""
    build, batch_of = SEQUENCES[name]
    torch.manual_seed(0)
    model = build(**OPTIONS.get(name, {}), **options).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return randomized(model), batch_of(2)


def fisher(keep):
    return prunekit.GroupFisherPruningCallback(keep=keep, round_to=1, interval=1, end_step=2)


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_default_pair_meets_its_budget_and_the_model_reloads_and_generates(name):
    assert check_fit(name)["result"] == "pass"


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_with_a_cache_is_cut_as_one_without(name, kernel, tmp_path):
    (model, batch), (without, _) = (built(name, attn_implementation=kernel, use_cache=x) for x in (True, False))
    batch = {"decoder_input_ids": batch.pop("labels"), **batch} if model.config.is_encoder_decoder else batch
    dense, analysis = copy.deepcopy(model), prunekit.trace(model, batch)
    heads = [group for group in analysis.groups if group.heads]
    assert heads
    assert not any(group.frozen_because for group in heads)
    assert "cache" in [output.kind for output in analysis.graph.structure.returned]
    plan = prunekit.prune(model, batch, keep=0.6)
    assert plan.kept == prunekit.prune(without, batch, keep=0.6).kept
    assert any(path in key for key in plan.kept for path in heads[-1].members)
    torch.testing.assert_close(model(**batch).logits, zeroed_twin(dense, plan)(**batch).logits, atol=1e-4, rtol=1e-4)

    batch.pop("decoder_input_ids", None)
    model.save_pretrained(tmp_path)
    reloaded = prunekit.load_pruned(built(name, attn_implementation=kernel)[0], tmp_path)
    chunked = {} if name in ("T5", "Whisper") else {"chunked": CACHES["static"] | {"prefill_chunk_size": 5}}
    assert_generates_alike(reloaded, batch, CACHES | chunked)
    torch.testing.assert_close(generated(reloaded, batch), generated(model, batch))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_survives_the_removal_of_each_branch(name, use_cache):
    model, batch = built(name, use_cache=use_cache)
    analysis = prunekit.trace(model, batch)
    sites = find_sites(model, analysis.graph, analysis.routes, ["depth"]).sites
    # The first cross attention stays, so that the encoder is read.
    assert len(sites) == len(analysis.graph.structure.branches) - model.config.is_encoder_decoder
    for site in sites:
        set_edits(cut := copy.deepcopy(model), site.edits[1])
        assert_generates_alike(cut, batch)


@pytest.mark.parametrize(("name", "sanity_steps"), [("GPT-2", 0), ("Qwen2", 0), ("Qwen2", 1), ("T5", 1)])
def test_validation_generates_with_every_cache_after_fisher_has_cut_heads(name, sanity_steps):
    class Generates(Trained):
        def validation_step(self, batch, batch_idx):
            assert_generates_alike(self.model, batch)

    model, batch = built(name)
    dense = copy.deepcopy(model)
    fit(Generates(model), [fisher(0.4)], [batch] * 4, [batch], num_sanity_val_steps=sanity_steps)
    assert macs(model, batch) <= 0.4 * macs(dense, batch)
    assert any("attn" in key.lower() or "Attention" in key for key in prunekit.Plan.of(model).kept)


def test_a_fit_that_generates_removes_cross_attention_and_refits_the_one_that_stays():
    model, batch = built("T5")
    with torch.no_grad():
        model.decoder.block[1].layer[1].EncDecAttention.o.weight.mul_(1e-3)
    callback = prunekit.AutoPruningCallback(0.8, cuts=("depth",), start_step=0)
    fit(Trained(model), [callback], [SEQUENCES["T5"][1](8) for _ in range(4)], [batch])
    assert "decoder.block.1.layer.1.prunekit_removed" in prunekit.Plan.of(model).edits
    assert_generates_alike(model, batch)


@pytest.mark.parametrize("paddings", [(3, 3, 3, 0), (0, 0, 0, 3)])
def test_llama_changes_its_kernel_with_the_padding_after_heads_are_cut(paddings):
    model, _ = built("Llama")
    trainer = fit(Trained(model), [fisher(0.4)], [to_continue(4, n) for n in paddings], [], limit_val_batches=0)
    assert trainer.global_step == 4
    assert min(layer.self_attn.o_proj.in_features for layer in model.model.layers) < 32


def test_wav2vec2_drops_other_layers_after_the_cut():
    model, batch = built("wav2vec2", layerdrop=0.3)
    trainer = fit(Trained(model), [fisher(0.5)], [batch] * 30, [batch])
    assert trainer.global_step == 30
    assert min(layer.attention.out_proj.in_features for layer in model.wav2vec2.encoder.layers) < 32


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_sams_encoder_loses_heads_beside_its_relative_positions(kernel):
    from transformers import SamVisionConfig, SamVisionModel

    sizes = {"hidden_size": 32, "mlp_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "output_channels": 8}
    layout = {"image_size": 32, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1]}
    model, x = SamVisionModel(SamVisionConfig(**sizes, **layout, attn_implementation=kernel)), torch.randn(2, 3, 32, 32)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    dense, plan = copy.deepcopy(model), prunekit.prune(model, x, keep=0.6)
    assert all(layer.attn.num_attention_heads < 4 for layer in model.vision_encoder.layers)
    assert_equals_twin(model, dense, plan, x)


@pytest.mark.parametrize("classes", [5, 0])
def test_eva02_tiny_reaches_a_quarter_and_without_a_head_says_how(classes):
    import timm

    model = timm.create_model("eva02_tiny_patch14_224", depth=2, num_classes=classes).eval()
    dense, x = copy.deepcopy(model), torch.randn(1, 3, 224, 224)
    if not classes:
        with pytest.raises(BudgetError, match=r"ignore_outputs=\['\*'\]"):
            prunekit.prune(model, x, keep=0.25)
    plan = prunekit.prune(model, x, keep=0.25, ignore_outputs=[] if classes else ["*"])
    assert torch_macs(model, x) <= 0.25 * torch_macs(dense, x)
    assert model.blocks[0].attn.num_heads == 1
    if classes:
        assert_equals_twin(model, dense, plan, x, twin_of=kept_twin)


def test_one_line_names_the_states_that_detr_returns_and_its_step_does_not_read(caplog):
    class Detector(Trained):
        def training_step(self, batch, batch_idx):
            output = self(**batch)
            return output.logits.square().mean() + output.pred_boxes.mean()

    def embeddings(**options):
        callback = prunekit.GroupFisherPruningCallback(keep=0.9, interval=1, end_step=1, **options)
        fit(Detector(detr()), [callback], [{"pixel_values": torch.randn(2, 3, 32, 32)}] * 2, [], limit_val_batches=0)
        return [line for line in caplog.messages if "ignore_outputs" in line], callback.pruner.analysis.groups

    with caplog.at_level(logging.INFO, "prunekit"):
        (line,), groups = embeddings()
        names = ["last_hidden_state", "encoder_last_hidden_state"]
        assert all(repr(name) in line for name in names)
        lines, freed = embeddings(ignore_outputs=names)
    assert lines == [line]
    assert sum(group.is_frozen_by("output") for group in freed) < sum(group.is_frozen_by("output") for group in groups)
