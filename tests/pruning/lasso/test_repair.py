import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from prunekit import GroupFisherPruningCallback
from prunekit.program import Program
from prunekit.pruning.calibration import Calibration, regressions
from prunekit.pruning.repair import repair
from tests.modules import Classifier, Residual, dataset, fit, loader
from tests.oracles import leftovers, randomized
from tests.pruning.lasso.support import assert_same_weights, error


def repaired(dense, batches):
    """Every other channel goes."""
    model = copy.deepcopy(dense)
    analysis = prunekit.trace(model, batches[0])
    units = np.concatenate([group.first + np.arange(0, group.size, 2) for group in analysis.groups[:-1]])
    with Calibration(model, map(Program.of, batches)) as calibration:
        result = repair(model, analysis, units, calibration)
    assert_same_weights(model, dense, 0)
    analysis.remove(model, units)
    result.write(model)
    return model


def test_each_consumer_is_lstsq_on_what_it_keeps(monkeypatch):
    dense = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3))
    x = torch.randn(4000, 6)
    model = repaired(dense, x.split(1000))
    for place, outputs in ((2, slice(1, None, 2)), (4, slice(None))):
        inputs = dense[:place](x)[:, 1::2]
        design = F.pad(inputs, (0, 1), value=1)
        best = design @ torch.linalg.lstsq(design, dense[: place + 1](x)[:, outputs]).solution
        torch.testing.assert_close(model[place](inputs), best, atol=1e-3, rtol=0)
    monkeypatch.setattr(regressions, "PASS_BYTES", 0)
    assert_same_weights(repaired(dense, x.split(1000)), model)


def test_batch_norm_is_recalibrated_as_torch_does_it():
    batches = torch.randn(32, 3, 6, 6).split(8)
    model = repaired(randomized(Residual()), batches)
    expected = copy.deepcopy(model)
    torch.optim.swa_utils.update_bn(batches, expected)
    for ours, theirs in zip(model.buffers(), expected.buffers(), strict=True):
        if ours.is_floating_point():
            torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def test_a_norm_held_in_eval_mode_keeps_its_statistics():
    dense = randomized(Residual())
    dense.top[1].eval()
    model = repaired(dense, [torch.randn(8, 3, 6, 6)])
    assert torch.equal(model.top[1].running_var, dense.top[1].running_var[1::2])
    assert not torch.equal(model.a[1].running_var, dense.a[1].running_var[1::2])


def test_repair_keeps_a_fisher_pruned_model_near_the_dense_one():
    dense, errors = randomized(Residual(norm=False)), []
    for with_repair in (False, True):
        module = Classifier(copy.deepcopy(dense), lr=0)
        callback = GroupFisherPruningCallback(keep=0.4, interval=1, end_step=3, round_to=1, repair=with_repair)
        fit(module, callback, data=loader(16, 128), max_steps=3)
        assert callback.done
        assert not leftovers(module)
        errors.append(error(module.net, dense, dataset().tensors[0].flip(2)))
    assert errors[1] < errors[0] / 2
