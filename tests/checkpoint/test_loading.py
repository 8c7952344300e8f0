import json
import sys
import zipfile
from fractions import Fraction
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from huggingface_hub import PyTorchModelHubMixin, save_torch_model
from torch import nn
from torch.optim.swa_utils import AveragedModel

import prunekit
from prunekit import Plan, load_pruned
from prunekit.checkpoint import load_state, store_plan
from prunekit.checkpoint.keys import match_prefix
from prunekit.checkpoint.resizing import resizing_on_load
from prunekit.errors import CheckpointError, ConfigError
from prunekit.tasks import ClassificationTask
from tests.graph.attention_models import Stock, Transformer
from tests.modules import Classifier, Residual, fit
from tests.oracles import randomized

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Module(pl.LightningModule):
    def __init__(self, width, norm=True, scale=1):
        super().__init__()
        self.save_hyperparameters()
        self.net = Residual(norm, width)

    def forward(self, x):
        return self.net(x) * float(self.hparams.scale)


class OneArgument(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)

    def configure_model(self):
        self.net = Residual(width=self.hparams["width"])

    def forward(self, x):
        return self.net(x)


class OnTheHub(Residual, PyTorchModelHubMixin):
    def __init__(self, width=16):
        super().__init__(width=width)


def pruned(model):
    prunekit.prune(randomized(model), X, round_to=1)
    return model.eval()


def saved(module, **changes):
    trainer = pl.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(pruned(module))
    trainer.save_checkpoint("saved.ckpt", weights_only=True)
    checkpoint = torch.load("saved.ckpt", weights_only=False)
    checkpoint["hyper_parameters"].update(changes)
    store_plan(checkpoint, module)
    torch.save(checkpoint, "saved.ckpt")
    return module


def test_a_class_is_built_from_the_saved_hyperparameters():
    module = saved(Module(20, norm=False, scale=3), lr_of_an_older_version=1)
    loaded = load_pruned(Module, "saved.ckpt")
    assert torch.equal(loaded(X), module(X))
    assert Plan.of(loaded) == Plan.of(module)


def test_a_class_that_takes_one_dict_and_makes_its_layers_late():
    (module := OneArgument({"width": 12})).configure_model()
    saved(module)
    assert torch.equal(load_pruned(OneArgument, "saved.ckpt").eval()(X), module(X))


def test_a_ready_task_comes_back_with_its_class_names():
    task = ClassificationTask("small_resnet", 2, model_args={"in_channels": 3})
    task.classes = ["cat", "dog"]
    saved(task)
    loaded = load_pruned(ClassificationTask, "saved.ckpt")
    assert loaded.classes == ["cat", "dog"]
    assert torch.equal(loaded.eval()(X), task(X))


def test_a_file_does_not_choose_the_class(monkeypatch):
    Path("planted.py").write_text("class Module: pass")
    monkeypatch.syspath_prepend(".")
    saved(Module(8), _class_path="planted.Module", _instantiator="planted.Module")
    assert type(load_pruned(Module, "saved.ckpt")) is Module
    saved(Module(8), scale=[{"class_path": "planted.Module", "init_args": {}}])
    with pytest.raises(CheckpointError, match=r"'scale'.*names a class.*Build the dense model yourself"):
        load_pruned(Module, "saved.ckpt")
    assert "planted" not in sys.modules


def test_an_argument_that_was_not_saved_is_named():
    torch.save(Module(8).state_dict(), "bare.pt")
    with pytest.raises(CheckpointError, match=r"'width'.*Build the dense model yourself"):
        load_pruned(Module, "bare.pt")
    with pytest.raises(ConfigError, match=r"torch\.nn\.Module"):
        load_pruned("bare.pt", Module)


def test_python_objects_load_only_when_asked_and_the_refusal_says_how():
    module = saved(Module(8, scale=Fraction(1, 2)))
    with pytest.raises(CheckpointError, match=r"fractions\.Fraction.*weights_only=False"):
        load_pruned(Module(8), "saved.ckpt")
    assert torch.equal(load_pruned(Module, "saved.ckpt", weights_only=False).eval()(X), module(X))


def test_the_docs_quote_what_load_from_checkpoint_says():
    saved(Module(8))
    with pytest.raises(RuntimeError) as caught:
        Module.load_from_checkpoint("saved.ckpt")
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    for words in ("Error(s) in loading state_dict for", "size mismatch for", "the shape in current model is"):
        assert words in str(caught.value)
        assert words in page


def test_a_hub_mixins_folder_loads_into_a_model_and_into_its_class():
    (model := pruned(OnTheHub(width=20))).save_pretrained("folder")
    for loaded in (load_pruned(OnTheHub(width=20), "folder").eval(), load_pruned(OnTheHub, "folder")):
        assert torch.equal(loaded(X), model(X))


@pytest.mark.parametrize("safe", [True, False])
def test_shards_with_tied_weights_and_a_plan(safe):
    def build():
        net = Residual()
        net.again = net.a
        return net

    Path("folder").mkdir()
    save_torch_model(model := pruned(build()), "folder", max_shard_size=4000, safe_serialization=safe)
    assert len(list(Path("folder").iterdir())) > 3
    assert torch.equal(load_pruned(build(), "folder").eval()(X), model(X))
    Plan.of(model).save("folder/prunekit_plan.json")
    assert Plan.of(load_pruned(build(), "folder")) == Plan.of(model)


def index(**weight_map):
    Path("folder/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("folder/model.safetensors").unlink(), "a folder without model.safetensors"),
        (lambda: (index(a="gone.safetensors"), Path("folder/model.safetensors").unlink()), "no checkpoint file.*gone"),
        (lambda: index(a="../model.safetensors"), "must name files of the same folder"),
        (lambda: (index(a="one.safetensors"), Path("folder/one.safetensors").touch()), "holds two saves"),
        (lambda: Path("folder/config.json").write_text("{"), "config.json is truncated"),
        (lambda: Path("folder/config.json").write_text('{"architecture": "x"}'), "does not hold the arguments"),
        (lambda: Plan.of(pruned(Module(16))).save("folder/prunekit_plan.json"), "is not that of its weights"),
    ],
)
def test_a_spoilt_folder_is_explained(spoil, message):
    pruned(OnTheHub()).save_pretrained("folder")
    spoil()
    with pytest.raises(CheckpointError, match=message):
        load_pruned(OnTheHub, "folder")


def test_the_entry_with_input_shapes_wins_in_either_order_and_a_dense_model_has_none():
    model, dense = pruned(Residual()), {}
    for order in ([None, [[1, 3, 6, 6]]], [[[1, 3, 6, 6]], None]):
        checkpoint = {}
        for shapes in order:
            store_plan(checkpoint, model, shapes)
        assert checkpoint["prunekit"]["plan"]["input_shapes"] == [[1, 3, 6, 6]]
    store_plan(dense, Residual())
    assert not dense


@pytest.mark.parametrize(
    ("part", "whole", "expected"),
    [
        ("a.w b.w", "net.a.w net.b.w head.w", ("", "net.", [])),
        ("net.a.w net.b.w", "a.w b.w", ("net.", "", [])),
        ("net.a.w net.b.w", "model.a.w model.b.w", ("net.", "model.", [])),
        ("a.w b.w", "a.w b.w ema.a.w ema.b.w", ("", "", [])),
        ("a.w b.w c.w", "module.a.w module.b.w other.a.w", ("", "module.", ["c.w"])),
    ],
)
def test_prefixes_are_inferred(part, whole, expected):
    match = match_prefix(part.split(), whole.split(), "The file")
    assert (match.removed, match.added, match.missing) == expected


def test_two_prefixes_that_fit_are_both_named():
    torch.save(nn.ModuleDict({"student": nn.Linear(2, 2), "teacher": (teacher := nn.Linear(2, 2))}).state_dict(), "f")
    with pytest.raises(CheckpointError, match=r"'student\.', 'teacher\.'"):
        load_pruned(nn.Linear(2, 2), "f")
    assert torch.equal(load_pruned(nn.Linear(2, 2), "f", "teacher").weight, teacher.weight)


class WithFrozenPart(Classifier):
    def __init__(self, gain=1):
        super().__init__()
        self.frozen, self.strict_loading = nn.Linear(3, 3).requires_grad_(False), False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["frozen.weight"]


def test_module_that_is_not_strict_may_leave_weights_out_of_its_checkpoint():
    fit(module := WithFrozenPart(), prunekit.LassoPruningCallback(keep=0.5), max_steps=1).save_checkpoint("a.ckpt")
    loaded = prunekit.load_pruned(WithFrozenPart, "a.ckpt")
    torch.testing.assert_close(loaded.net.state_dict(), module.net.state_dict(), rtol=0, atol=0)


def test_class_that_is_built_without_its_arguments_gets_a_warning_also_from_an_archive():
    torch.save(WithFrozenPart().state_dict(), "weights.pt")
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("weights.pt")
    with pytest.warns(prunekit.PrunekitWarning, match="defaults for gain"):
        prunekit.load_pruned(WithFrozenPart, "zip://weights.pt::all.zip")


def test_teacher_checkpoint_with_objects_is_refused_with_a_way_that_works():
    torch.save({"state_dict": Classifier().state_dict(), "loss": nn.MSELoss()}, "teacher.ckpt")
    with pytest.raises(prunekit.PrunekitError, match=r"teacher=load_pruned\(model, path, weights_only=False\)"):
        fit(Classifier(), prunekit.DistillationCallback(teacher_checkpoint="teacher.ckpt"))


class Scaled(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Embedding(9, width), nn.Linear(width, 2))
        self.embed_scale = width**0.5


@pytest.mark.parametrize(
    ("build", "number"),
    [
        (lambda width: Transformer(width=width, depth=2), "blocks.0.attn.num_heads"),
        (lambda width: Transformer(Stock, width=width, depth=1), "num_heads"),
        (lambda width: nn.Sequential(nn.Conv2d(3, width, 1), nn.GroupNorm(4, width), nn.Conv2d(width, 2, 1)), "groups"),
        (Scaled, "embed_scale"),
    ],
)
def test_a_narrower_dense_model_does_not_pass_for_a_pruned_one(build, number):
    torch.save(build(32).state_dict(), "narrow.pt")
    model = build(64)
    with pytest.raises(CheckpointError, match=f"1/2 of each of this model's widths.*{number}"):
        load_pruned(model, "narrow.pt")
    assert str(model) == str(build(64))


def test_a_narrower_model_that_computes_the_same_either_way_loads():
    torch.save((narrow := randomized(Residual(width=8)).eval()).state_dict(), "narrow.pt")
    assert torch.equal(load_pruned(Residual(width=16), "narrow.pt").eval()(X), narrow(X))


@pytest.mark.parametrize("has_plan", [True, False])
def test_a_state_of_other_widths_loads_in_both_directions(has_plan):
    dense, small, model = randomized(Residual()).eval(), pruned(Residual()), Residual().eval()
    for other in (small, dense):
        load_state(model, torch.compile(other).state_dict(), Plan.of(other) if has_plan else None, source="It")
        assert torch.equal(model(X), other(X))
    with pytest.raises(CheckpointError, match="It holds other layers"):
        load_state(model, Residual(norm=False).state_dict(), source="It")


class HeadsOnTheHub(Transformer, PyTorchModelHubMixin):
    def __init__(self, heads, lr=0.1):
        super().__init__(heads=heads, depth=1)


def test_a_folder_of_other_arguments_is_refused_though_its_shapes_fit():
    HeadsOnTheHub(4).save_pretrained("folder")
    load_pruned(HeadsOnTheHub(4, lr=0.5), "folder")
    with pytest.raises(CheckpointError, match="has heads=4, and this model has 2"):
        load_pruned(HeadsOnTheHub(2), "folder")


class KeepsAnAverage(Module):
    def on_load_checkpoint(self, checkpoint):
        self.outside = [AveragedModel(Residual(width=self.hparams.width))]
        self.outside[0].load_state_dict(checkpoint["average"])


def test_a_copy_that_the_modules_own_hook_loads_is_resized_with_it():
    module = saved(KeepsAnAverage(16))
    torch.save(torch.load("saved.ckpt") | {"average": AveragedModel(module.net).state_dict()}, "saved.ckpt")
    (average,) = load_pruned(KeepsAnAverage, "saved.ckpt").outside
    assert torch.equal(average.eval()(X), module(X))
    assert Plan.of(average.module).kept == Plan.of(module.net).kept
    with resizing_on_load(Plan.of(module)):
        average.load_state_dict(AveragedModel(Residual()).state_dict())
        with pytest.raises(RuntimeError, match="size mismatch"):
            nn.Linear(4, 4).load_state_dict(nn.Linear(4, 2).state_dict())
    assert not Plan.of(average).kept
    with pytest.raises(RuntimeError, match="size mismatch"):
        Residual().load_state_dict(module.net.state_dict())
