"""A pruned model that its own library saved comes back with the same outputs."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import prunekit
from prunekit.errors import CheckpointError, ConfigError
from prunekit.utils.nested import tensors_in
from tests.graph.attention_models import LIBRARY_MODELS, transformers_model
from tests.residual import conv_net

pytestmark = pytest.mark.integrations

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
TRANSFORMERS = {name.split()[1]: build for name, build in LIBRARY_MODELS.items() if name.startswith("transformers")}
TRANSFORMERS["ResNet"] = transformers_model("ResNetForImageClassification", "ResNetConfig", **RESNET)


def pruned(model):
    prunekit.prune(model.eval(), X, keep=0.7, round_to=1)
    return model


def assert_same(loaded, model):
    assert str(loaded) == str(model)
    torch.testing.assert_close(tensors_in(loaded.eval()(X)), tensors_in(model(X)), rtol=0, atol=0)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_save_pretrained_then_load_pruned(name):
    model = pruned(TRANSFORMERS[name]())
    model.save_pretrained("whole")
    assert_same(prunekit.load_pruned(TRANSFORMERS[name](), "whole"), model)
    model.save_pretrained("shards", max_shard_size="10KB")
    prunekit.Plan.of(model).save("shards/prunekit_plan.json")
    assert Path("shards/model.safetensors.index.json").exists()
    loaded = prunekit.load_pruned(type(model), "shards")
    assert_same(loaded, model)
    assert prunekit.Plan.of(loaded) == prunekit.Plan.of(model)


def test_renamed_keys_load_from_the_weights_file_and_into_a_wrapper():
    (model := pruned(TRANSFORMERS["ViT"]())).save_pretrained("folder")
    assert prunekit.checkpoint.read_weights("folder")[0].keys() != model.state_dict().keys()
    assert_same(prunekit.load_pruned(TRANSFORMERS["ViT"](), "folder/model.safetensors"), model)
    assert_same(prunekit.load_pruned(nn.ModuleDict({"net": TRANSFORMERS["ViT"]()}), "folder").net, model)
    with pytest.raises(CheckpointError, match="another architecture"):
        prunekit.load_pruned(TRANSFORMERS["ResNet"](), "folder")


def test_saving_again_with_another_shard_size_loads_the_newer_weights():
    model = TRANSFORMERS["ResNet"]()
    model.save_pretrained("folder", max_shard_size="10KB")
    pruned(model).save_pretrained("folder")
    assert_same(prunekit.load_pruned(type(model), "folder"), model)


def test_a_config_does_not_choose_the_code():
    (model := pruned(TRANSFORMERS["ViT"]())).save_pretrained("folder")
    Path("folder/planted.py").write_text("raise SystemExit")
    named = {
        "auto_map": {"AutoConfig": "planted.Config"},
        "architectures": ["ResNetModel"],
        "attn_implementation": "no",
    }
    Path("folder/config.json").write_text(json.dumps(json.loads(Path("folder/config.json").read_text()) | named))
    assert_same(prunekit.load_pruned(type(model), "folder"), model)


@pytest.mark.parametrize(("name", "safe"), [("timm ViT", True), ("timm Swin", False)])
def test_a_timm_hub_folder(name, safe):
    model = pruned(LIBRARY_MODELS[name]())
    pytest.importorskip("timm.models._hub").save_for_hf(model, "folder", safe_serialization=safe)
    assert_same(prunekit.load_pruned(LIBRARY_MODELS[name](), "folder"), model)
    with pytest.raises(CheckpointError, match="Build the dense model yourself"):
        prunekit.load_pruned(type(model), "folder")


def test_an_smp_folder_needs_no_download_of_the_encoder(monkeypatch):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = pruned(smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, decoder_channels=32, classes=3))
    model.config["encoder_weights"] = "imagenet"
    model.save_pretrained("folder")
    monkeypatch.setattr(smp.encoders, "hf_hub_download", lambda *args, **kwargs: pytest.fail("a download"))
    assert_same(prunekit.load_pruned(smp.DeepLabV3Plus, "folder"), model)


def test_a_hub_mixins_folder_without_some_blocks_loads_and_from_pretrained_refuses_it():
    class Net(nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.net = conv_net()

        def forward(self, x):
            return self.net(x)

    prunekit.prune(model := Net().eval(), X, keep=0.6, data=[X] * 8, cuts=("depth",))
    for saved in (model, copy.deepcopy(model)):
        Net().save_pretrained("folder")
        saved.save_pretrained("folder")
        assert_same(prunekit.load_pruned(Net(), "folder"), model)
        with pytest.raises(FileNotFoundError):
            Net.from_pretrained("folder")


def test_an_integration_is_imported_only_for_its_own_models():
    script = """import sys, torch, prunekit
torch.save({"other": torch.zeros(1)}, "other.pt")
try: prunekit.load_pruned(torch.nn.Linear(2, 2), "other.pt")
except prunekit.PrunekitError: sys.exit([name for name in sys.modules if "prunekit.integrations." in name] or 0)
sys.exit("no error")"""
    subprocess.run([sys.executable, "-c", script], check=True)


def vit(width=32, heads=4, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": heads, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes | settings)
    return transformers.ViTForImageClassification(config).eval()


@pytest.mark.parametrize("kind", ["depth", "tokens"])
def test_a_folder_with_cuts_beyond_width_loads_and_from_pretrained_refuses_it(kind):
    model = vit(num_hidden_layers=2)
    assert prunekit.prune(model, X, keep=0.8, data=torch.randn(32, 3, 32, 32).split(8), cuts=(kind,)).edits
    for saved in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        saved.save_pretrained("cut")
        with pytest.raises(ValueError, match="load_pruned"):
            type(model).from_pretrained("cut")
    with pytest.raises(ConfigError, match=r"model\.push_to_hub"):
        model.save_pretrained("cut", push_to_hub=True)
    for dense in (type(model), vit(num_hidden_layers=2), type(model)(type(model.config).from_pretrained("cut"))):
        assert_same(prunekit.load_pruned(dense, "cut"), model)

    vit(num_hidden_layers=2).save_pretrained("dense")
    prunekit.load_pruned(model, "dense").save_pretrained("cut")
    assert_same(type(model).from_pretrained("cut"), model)


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ({"width": 64}, "hidden_size=32"),
        ({"heads": 2}, "num_attention_heads=4"),
        ({"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_a_folder_of_another_config_is_refused(other, name):
    vit().save_pretrained("folder")
    with pytest.raises(CheckpointError, match=f"another architecture.*{name}"):
        prunekit.load_pruned(vit(**other), "folder")


def test_a_config_tells_an_evenly_halved_model_from_a_narrower_one():
    model = vit(64)
    analysis = prunekit.trace(model, X)
    groups = [group for group in analysis.groups if not group.frozen_because]
    halves = [unit for group in groups for unit in range(group.first, group.first + group.size, 2)]
    analysis.remove(model, halves)
    model.save_pretrained("folder")
    loaded = prunekit.load_pruned(vit(64, hidden_dropout_prob=0.1), "folder")
    assert torch.equal(loaded(X).logits, model(X).logits)
    with pytest.raises(CheckpointError, match="built narrower"):
        prunekit.load_pruned(vit(64), "folder/model.safetensors")


def test_a_timm_folder_of_another_architecture_with_the_same_shapes_is_refused():
    timm = pytest.importorskip("timm")
    pytest.importorskip("timm.models._hub").save_for_hf(timm.create_model("tf_mobilenetv3_small_100"), "folder")
    with pytest.raises(CheckpointError, match="architecture='tf_mobilenetv3_small_100'"):
        prunekit.load_pruned(timm.create_model("mobilenetv3_small_100"), "folder")


def test_a_class_takes_the_folders_dtype_and_a_built_model_keeps_its_own():
    (model := pruned(vit()).bfloat16()).save_pretrained("folder")
    loaded = prunekit.load_pruned(type(model), "folder")
    assert loaded.dtype == torch.bfloat16
    assert torch.equal(loaded(X).logits, model(X).logits)
    assert prunekit.load_pruned(vit(), "folder").dtype == torch.float32
