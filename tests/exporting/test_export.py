import copy
import json
import subprocess
import sys
import warnings
from collections import namedtuple
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from torch import nn

import prunekit
from prunekit.errors import ConfigError, ExportError
from prunekit.exporting import pt2_file
from tests.modules import Classifier, Residual
from tests.oracles import leftovers, randomized

SAMPLE = torch.zeros(1, 3, 6, 6)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def pruned():
    net = randomized(Residual())
    return net, prunekit.prune(net, SAMPLE, round_to=1)


def in_onnxruntime(path, **feed):
    session = onnxruntime.InferenceSession(str(path))
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    return {output.name: torch.as_tensor(array) for output, array in zip(session.get_outputs(), outputs, strict=True)}


def run_file(path, x):
    if path.endswith(".onnx"):
        return in_onnxruntime(path, input=x)["output"]
    if path.endswith(".pt2"):
        return torch.export.load(path).module()(x)
    return prunekit.load_pruned(Residual(), path).eval()(x)


def stored_entry(path):
    if path.endswith(".onnx"):
        return json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}["prunekit"])
    if path.endswith(".pt2"):
        torch.export.load(path, extra_files=(extra := {"prunekit": ""}))
        return json.loads(extra["prunekit"])
    with safe_open(path, "pt") as reader:
        return json.loads(reader.metadata()["prunekit"])


@pytest.mark.parametrize("path", ["net.onnx", "net.pt2", "net.safetensors"])
def test_the_file_computes_eval_mode_at_any_batch_and_the_model_is_untouched(path):
    net, plan = pruned()
    net.a.eval()
    before, modes, rng = copy.deepcopy(net.state_dict()), [m.training for m in net.modules()], torch.get_rng_state()
    prunekit.export(net, SAMPLE, path, classes=["a", "b", "c", "Zürich"])
    assert torch.equal(torch.get_rng_state(), rng)
    assert [module.training for module in net.modules()] == modes
    assert not leftovers(net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert [file.name for file in Path().iterdir()] == [path]
    for size in (1, 5):
        x = torch.randn(size, 3, 6, 6)
        torch.testing.assert_close(run_file(path, x), net.eval()(x), rtol=1e-4, atol=1e-5)
    entry = stored_entry(path)
    assert (entry["version"], entry["classes"][-1]) == (3, "Zürich")
    assert prunekit.Plan.from_dict(entry["plan"]) == plan


def test_a_version_1_safetensors_file_still_loads():
    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    prunekit.load_pruned(net, FIXTURES / "export_v1.safetensors")
    assert prunekit.Plan.of(net).kept["0.weight"] == {0: [2, 3]}
    # Rows (4, 5) and (6, 7) with biases 2 and 3, into weights 2 and 3.
    assert net(torch.ones(2)).item() == 2 * 11 + 3 * 16


def test_tied_compiled_and_half_weights_come_back_exactly():
    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).bfloat16()
        net[2].weight = net[0].weight
        return net

    net = build()
    prunekit.export(torch.compile(net), torch.zeros(1, 4), "tied.safetensors")
    again = prunekit.load_pruned(build(), "tied.safetensors")
    assert again[2].weight is again[0].weight
    torch.testing.assert_close(again.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_a_module_without_forward_exports_only_its_weights():
    module = Classifier(pruned()[0])
    prunekit.export(module, SAMPLE, "module.safetensors")
    assert prunekit.load_pruned(Residual(), "module.safetensors").top[0].weight.equal(module.net.top[0].weight)
    with pytest.raises(ExportError, match="no forward method"):
        prunekit.export(module, SAMPLE, "module.onnx")


Pair = namedtuple("Pair", "logits extra")


class TwoInputs(Classifier):
    def __init__(self):
        super().__init__(torch.compile(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)))

    def forward(self, tokens, shift, scale=1.0):
        y = self.net(tokens) * scale + shift
        return Pair(y, {"mean": y.mean(1)})


@pytest.mark.slow
def test_keyword_inputs_and_nested_outputs_of_a_compiled_lightning_module():
    module, example = TwoInputs(), {"tokens": torch.rand(2, 5, 8), "shift": torch.rand(8), "scale": 3.0}
    other = {"tokens": torch.rand(4, 5, 8), "shift": torch.rand(8)}
    with torch.compiler.set_stance("force_eager"):
        logits, extra = module.eval()(**other, scale=3.0)
    assert prunekit.export(module, example, "m.onnx").inputs == {"tokens": ["batch", 5, 8], "shift": [8]}
    torch.testing.assert_close(in_onnxruntime("m.onnx", **other), {"output": logits, **extra}, rtol=1e-4, atol=1e-5)
    prunekit.export(module, example, "m.pt2")
    torch.testing.assert_close(torch.export.load("m.pt2").module()(**other, scale=3.0), (logits, extra))


class Custom(nn.Linear):
    def __init__(self, then):
        super().__init__(4, 4)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x))


def test_a_batch_size_in_the_code_stays_fixed():
    assert prunekit.export(Custom(lambda y: y.view(1, 2, 2)), torch.ones(1, 4), "m.pt2").inputs == {"input": [1, 4]}


@pytest.mark.slow
def test_a_torchscript_block_is_exported():
    net, x = nn.Sequential(torch.jit.script(nn.Linear(4, 3)), nn.ReLU()), torch.randn(6, 4)
    prunekit.export(net, x[:1], "m.onnx")
    torch.testing.assert_close(run_file("m.onnx", x), net(x))
    with pytest.raises(ExportError, match="unscripted"):
        prunekit.export(net, x[:1], "m.pt2")


@pytest.mark.parametrize("path", ["m.onnx", "m.pt2"])
def test_a_branch_on_values_is_refused_and_the_old_file_stays(path):
    Path(path).write_text("old")
    with pytest.raises(ExportError, match=r"branches on a tensor's values \(test_export.py:\d+\)"):
        prunekit.export(Custom(lambda y: y if y.sum() > 100 else -y), torch.ones(1, 4), path)
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(path, "old")]


def test_a_file_that_disagrees_is_not_written(monkeypatch):
    def slightly_off(*args):
        run = load(*args)
        return lambda tensors: [output * 1.01 for output in run(tensors)]

    load = pt2_file.load
    monkeypatch.setattr(pt2_file, "load", slightly_off)
    with pytest.raises(ExportError, match=r"disagrees with the model on the example: 'output' is off by 0\.01"):
        prunekit.export(nn.Linear(4, 2), torch.ones(1, 4), "m.pt2")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("example", "path", "error", "message"),
    [
        (SAMPLE, "m.tflite", ConfigError, "one of .onnx, .pt2, .safetensors"),
        (SAMPLE, "folder.pt2", ConfigError, "is a folder"),
        (SAMPLE, "file/m.pt2", ExportError, "cannot be written"),
        (torch.zeros(1, 5, 6, 6), "m.safetensors", ExportError, r"does not run on an input of shape \[\[1, 5, 6, 6"),
        ((1, 3, 6, 6), "m.onnx", ExportError, "holds no tensor"),
    ],
)
def test_mistakes_are_named(example, path, error, message):
    Path("folder.pt2").mkdir()
    Path("file").touch()
    with pytest.raises(error, match=message):
        prunekit.export(Residual(), example, path)
    assert len(list(Path().iterdir())) == 2


@pytest.mark.slow
def test_the_files_run_without_prunekit():
    net, x = pruned()[0].eval(), torch.randn(2, 3, 6, 6)
    torch.save((x, net(x).detach()), "case.pt")
    for path in ("m.onnx", "m.pt2"):
        prunekit.export(net, SAMPLE, path)
    script = """
import sys; sys.modules["prunekit"] = None
import onnxruntime, torch
x, y = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("m.pt2").module()(x), y)
torch.testing.assert_close(torch.tensor(onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})[0]), y)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_a_cuda_model_stays_on_its_device():
    net, x = pruned()[0].cuda().eval(), torch.randn(2, 3, 6, 6)
    prunekit.export(net, SAMPLE.cuda(), "m.onnx")
    torch.testing.assert_close(run_file("m.onnx", x), net(x.cuda()).cpu(), rtol=1e-2, atol=1e-2)


def test_a_compiled_model_exports_as_onnx():
    net, x = nn.Linear(4, 2), torch.randn(1, 4)
    prunekit.export(torch.compile(net), x, "compiled.onnx")
    (found,) = onnxruntime.InferenceSession("compiled.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), net(x))


BY_BATCH = {
    "chunks": lambda y: torch.cat([rows.relu() for rows in y.split(8)]),
    "large batches": lambda y: y * (2 if y.shape[0] > 12 else 1),
}


@pytest.mark.parametrize("name", BY_BATCH)
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_file_refuses_the_batches_that_it_would_get_wrong(name, is_traced):
    net, x = nn.Sequential(Custom(BY_BATCH[name])), torch.randn(20, 4)
    if is_traced:
        net.append(torch.jit.script(nn.Tanh()))  # which torch.export cannot follow
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", prunekit.PrunekitWarning)
        prunekit.export(net, x[:2], "m.onnx")
    torch.testing.assert_close(run_file("m.onnx", x[2:4]), net(x[2:4]))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_file("m.onnx", x)


class Keeps(nn.Linear):
    """Remembers its last input, and has a buffer that is a slice of the data."""

    def __init__(self, data):
        super().__init__(4, 4)
        self.register_buffer("centre", data[0])
        self.register_buffer("last", torch.zeros(1, 4))
        self.shift = data[1]

    def forward(self, x):
        self.last.copy_(x[:1])
        y = super().forward(x - self.centre) + self.shift
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))


@pytest.mark.parametrize("path", ["m.onnx", "m.pt2", "m.safetensors"])
def test_a_file_holds_no_sample_and_no_local_path(path):
    data = torch.randn(6, 4)
    prunekit.export(Keeps(data), data[2:4], path)
    content = Path(path).read_bytes()
    assert data[0].numpy().tobytes() in content
    assert not [row for row in data[2:] if row.numpy().tobytes() in content]
    for place in (Path(__file__).parent, Path(torch.__file__).parent, Path(prunekit.__file__).parent, Path.cwd()):
        assert str(place).encode() not in content


def test_a_small_error_on_a_large_offset_is_noticed():
    net = Custom(lambda y: 1013 + y + (0.5 if torch.compiler.is_exporting() else 0))
    with pytest.raises(ExportError, match="span only"):
        prunekit.export(net, torch.randn(4, 4), "m.pt2")


def test_running_out_of_memory_is_not_taken_for_a_model_that_cannot_be_exported():
    def exhausted(y):
        if len(y) == 3:
            raise torch.OutOfMemoryError("out of memory")
        return y

    with pytest.raises(torch.OutOfMemoryError):
        prunekit.export(
            Custom(lambda y: y if torch.compiler.is_exporting() else exhausted(y)), torch.ones(1, 4), "m.pt2"
        )


@pytest.mark.parametrize("place", [torch.float64, pytest.param("cuda", marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("path", ["m.safetensors", "m.pt2"])
def test_a_plain_tensor_attribute_goes_where_the_weights_go(path, place):
    class Mixed(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.mixing

    net, again, x = Mixed(4, 4).to(place), Mixed(4, 4), torch.randn(3, 4)
    again.mixing = torch.randn(4, 4)
    net.mixing = again.mixing.to(place)
    prunekit.export(net, x[:1].to(place), path)
    loaded = torch.export.load(path).module() if path == "m.pt2" else prunekit.load_pruned(again, path)
    torch.testing.assert_close(loaded(x), net(x.to(place)).cpu().float(), rtol=1e-2, atol=1e-2)
