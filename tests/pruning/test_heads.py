"""Every method treats a head as any other unit."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint

import prunekit
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration
from prunekit.pruning.repair import repair
from tests.graph import attention_models as models
from tests.graph.attention_models import HEAD_SIZE, HEADS, WIDTH, Transformer
from tests.modules import Classifier, fit
from tests.oracles import randomized

X = torch.randn(8, 3, 12, 20, generator=torch.Generator().manual_seed(0))
Y = torch.arange(8) % 5

both_kinds = pytest.mark.parametrize("attention", [models.Fused, models.Stock])


def projections(model):
    """The first block's weight and bias for queries, keys and values, and its output projection."""
    attention = model.blocks[0].attn
    if isinstance(attention, models.Stock):
        return attention.attention.in_proj_weight, attention.attention.in_proj_bias, attention.attention.out_proj
    return attention.qkv.weight, attention.qkv.bias, attention.proj


def heads_of(analysis):
    return next(group for group in analysis.groups if group.heads)


def with_a_repeated_head(attention):
    """Head 3 computes what head 0 does, so a refit can do without either."""
    model = randomized(Transformer(attention, depth=1))
    with torch.no_grad():
        for tensor in projections(model)[:2]:
            by_head = tensor.view(3, HEADS, HEAD_SIZE, -1)
            by_head[:, 3] = by_head[:, 0]
    return model


@both_kinds
def test_a_heads_fisher_score_is_that_of_a_gate_on_its_columns(attention):
    model = randomized(Transformer(attention, depth=1))
    weight, expected = projections(model)[2].weight, 0
    for x, y in zip(X, Y, strict=True):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(x[None]), y[None]) / len(X), weight)
        expected += (gradient * weight.detach()).view(WIDTH, HEADS, HEAD_SIZE).sum((0, 2)).square()
    with prunekit.GroupFisherPruner(model, X, end_step=100) as pruner:
        F.cross_entropy(model(X), Y).backward()
        pruner.step()
    torch.testing.assert_close(pruner.scores[heads_of(pruner.analysis).name], expected, rtol=1e-3, atol=0)


@both_kinds
def test_lasso_drops_a_repeated_head_at_no_loss(attention):
    model = with_a_repeated_head(attention)
    dense = copy.deepcopy(model)
    pruner = prunekit.LassoPruner(model, X, prune_ratio=0.25, exclude=["embed", "blocks.0.mlp"])
    pruner.prune([torch.randn(64, 3, 12, 20)], progress=False)
    assert projections(model)[2].in_features == 3 * HEAD_SIZE
    torch.testing.assert_close(model(X), dense(X), atol=5e-3, rtol=0)


@both_kinds
def test_repair_makes_up_for_a_repeated_head(attention):
    model = with_a_repeated_head(attention)
    dense, analysis = copy.deepcopy(model), prunekit.trace(model, X)
    with Calibration(model, [Program.of(torch.randn(64, 3, 12, 20))], 64) as calibration:
        result = repair(model, analysis, np.array([heads_of(analysis).first]), calibration)
    analysis.remove(model, result.units)
    unrepaired = (model(X) - dense(X)).abs().max()
    result.write(model)
    assert (model(X) - dense(X)).abs().max() < unrepaired / 10


@both_kinds
def test_a_run_that_loses_heads_resumes_to_the_same_weights(attention):
    def run(*callbacks, **options):
        torch.manual_seed(0)
        module = Classifier(Transformer(attention, depth=1))
        pruner = prunekit.GroupFisherPruningCallback(keep=0.4, interval=1, end_step=4)
        fit(module, pruner, *callbacks, data=[(X, Y)], max_steps=6, **options)
        return module.net

    unbroken = run(ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert projections(unbroken)[2].in_features < WIDTH
    torch.testing.assert_close(run(ckpt_path="step=3.ckpt").state_dict(), unbroken.state_dict())
    loaded = prunekit.load_pruned(Transformer(attention, depth=1), "step=6.ckpt")
    torch.testing.assert_close(loaded(X), unbroken(X))


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2"])
def test_pruned_attention_exports_and_agrees(file):
    model = randomized(Transformer()).eval()
    model.blocks[1].attn = models.Stock()
    plan = prunekit.prune(model, X, keep=0.2)
    assert {"embed.weight", "blocks.0.attn.proj.weight", "blocks.1.attn.attention.in_proj_bias"} <= plan.kept.keys()
    prunekit.export(model, X[:2], file)
    if file.endswith(".onnx"):
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        actual = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: X.numpy()})[0])
    else:
        actual = torch.export.load(file).module()(X)
    torch.testing.assert_close(actual, model(X), atol=1e-4, rtol=1e-4)
