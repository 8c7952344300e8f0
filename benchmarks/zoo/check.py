"""Pruning one model and checking the result with nothing of prunekit's but the plan."""

import copy
import functools
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import prunekit
from benchmarks.zoo.models import DETECTORS, build, images, training_arguments
from benchmarks.zoo.transformer_models import TRANSFORMERS
from oracles.twins import attention_written_out, flat, kept_twin, torch_macs, zeroed_twin

KEEP, TRANSFORMER_KEEP = 0.7, 0.25
# By the word that the tables show. A model is compared with the next only if it differs from the one before.
TWINS = {"zeroed": zeroed_twin, "kept": kept_twin, "kept, rescaled": functools.partial(kept_twin, rescale_heads=True)}


def any_loss(output):
    return sum(tensor.square().mean() for tensor in flat(output) if tensor.requires_grad and tensor.numel())


class Wrapped(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        return any_loss(self.net(*batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)  # weights held still, so that the twin is known


def fit(module, callbacks, batches, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **quiet, **options)
    trainer.fit(module, DataLoader(batches, batch_size=None))


def by_magnitude(name, model, batch):
    return prunekit.prune(model, batch[:1], keep=KEEP, round_to=1)


def with_defaults(name, model, batch):
    return prunekit.prune(model, batch[:1], keep=TRANSFORMER_KEEP)


def by_fisher(name, model, batch):
    callback = prunekit.GroupFisherPruningCallback(keep=KEEP, round_to=1, interval=1, end_step=2)
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    fit(Wrapped(model), [callback], [training_arguments(name, batch)] * 2)
    plan = prunekit.Plan.of(model)
    for key, buffer in model.named_buffers():  # the dense BatchNorm statistics, to compare like with like
        for axis, kept in plan.kept.get(key, {}).items():
            buffers[key] = buffers[key].index_select(axis, torch.tensor(kept))
        buffer.copy_(buffers[key])
    return plan


def results_with_batch_statistics(name, model, plan, batch, dtype):
    """What each layer of unchanged width gives, and the outputs; a detector's NMS would magnify rounding."""
    model, results = copy.deepcopy(model).eval().to(dtype), []
    for path, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train()
        is_whole = int(getattr(module, "transposed", False)) not in plan.kept.get(f"{path}.weight", {})
        if name in DETECTORS and isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and is_whole:
            module.register_forward_hook(lambda module, args, output: results.append(output.clone()))
    with torch.no_grad():
        output = model([image.to(dtype) for image in batch] if name in DETECTORS else batch.to(dtype))
    return results if name in DETECTORS else flat(output)


def equal_twin(name, pruned, dense, plan, batch):
    """The first of `TWINS` that the pruned model equals, or None."""
    for dtype in (torch.float32, torch.float64):  # batch statistics magnify rounding in an untrained net
        ours = results_with_batch_statistics(name, pruned, plan, batch, dtype)
        for word, twin_of in TWINS.items():
            theirs = results_with_batch_statistics(name, twin_of(dense, plan), plan, batch, dtype)
            pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if b.numel()]
            if pairs and all(a.shape == b.shape and (a - b).abs().max() <= 1e-3 * b.abs().max() for a, b in pairs):
                return word
    return None


def output_shapes(name, model, batch):
    with torch.no_grad():
        return [tensor.shape[name in DETECTORS :] for tensor in flat(model.eval()(batch))]


class _HeadCounter(TorchDispatchMode):
    """With attention written out, each softmax has one map of scores for each head (and each window)."""

    def __init__(self):
        super().__init__()
        self.maps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "softmax" in function.__name__ and args[0].ndim > 2:
            self.maps.append(args[0].shape[-3])
        return function(*args, **(kwargs or {}))


def heads(model, image):
    with torch.no_grad(), attention_written_out(), _HeadCounter() as counter:
        model.eval()(image)
    return sum(counter.maps)


def assert_same_outputs(actual, expected, message):
    pairs = zip(flat(actual), flat(expected), strict=True)
    assert all((a - b).abs().max() <= 1e-3 * b.abs().max() for a, b in pairs), message


@torch.no_grad()
def check_exports(name, model, batch):
    import onnxruntime

    expected = model.eval()(batch)
    with tempfile.TemporaryDirectory() as folder:
        weights, graph = Path(folder) / "model.safetensors", Path(folder) / "model.onnx"
        prunekit.export(model, batch, weights)
        assert_same_outputs(prunekit.load_pruned(build(name), weights).eval()(batch), expected, "the reload differs")
        prunekit.export(model, batch, graph)
        session = onnxruntime.InferenceSession(graph)
        arrays = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        assert_same_outputs([torch.from_numpy(array) for array in arrays], expected, "the ONNX file differs")


def train_one_step(name, model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    any_loss(model.train()(*training_arguments(name, batch))).backward()
    optimizer.step()


def check(name, method):
    """A record whose "result" is "pass", "refused" (with the model untouched) or "BROKEN"."""
    torch.manual_seed(0)
    dense = build(name)
    model, batch = copy.deepcopy(dense), images(name, dense, 2)
    record = {"model": name}
    started = time.process_time()
    try:
        plan = method(name, model, batch)
    except prunekit.PrunekitError as error:
        untouched = all(map(torch.equal, model.state_dict().values(), dense.state_dict().values()))
        return record | {"result": "refused" if untouched else "BROKEN", "note": " ".join(str(error).split("\n")[:2])}
    record["seconds"] = round(time.process_time() - started, 1)
    record["macs"] = round(torch_macs(model, batch[:1]) / torch_macs(dense, batch[:1]), 5)
    keep = TRANSFORMER_KEEP if name in TRANSFORMERS else KEEP
    assert 6 / 7 * keep <= record["macs"] <= keep, f"{record['macs']:.2%} of the MACs are left"
    assert output_shapes(name, model, batch[:1]) == output_shapes(name, dense, batch[:1]), "output shapes changed"
    record["twin"] = equal_twin(name, model, dense, plan, batch)
    assert record["twin"], "differs from its twin"
    if name in TRANSFORMERS:
        record["heads"] = [heads(net, batch[:1]) for net in (model, dense)]
        assert record["heads"][0] < record["heads"][1], "it has all its heads"
        check_exports(name, model, batch)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(Path(folder) / "plan.json")
        reloaded = prunekit.Plan.load(Path(folder) / "plan.json").apply(dense)
    assert all(map(torch.equal, reloaded.state_dict().values(), model.state_dict().values())), "the plan differs"
    train_one_step(name, reloaded, batch)
    return record | {"result": "pass"}
