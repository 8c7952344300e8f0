from unittest.mock import Mock

import huggingface_hub
import huggingface_hub.errors
import pytest
import torch
from safetensors.torch import save_file
from torchvision import models

from prunekit.errors import CheckpointError, ConfigError, PrunekitWarning
from prunekit.tasks import ClassificationTask, DetectionTask


def randomised(net):
    for value in net.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.01, 0.02)
    return net.eval()


def small(classes=5, **options):
    return ClassificationTask("small_resnet", classes, **options)


@pytest.fixture(scope="module")
def vgg16(tmp_path_factory):
    """A VGG-16 file, less the half gigabyte of its linear layers."""
    features = randomised(models.vgg.make_layers(models.vgg.cfgs["D"]))
    path = tmp_path_factory.mktemp("vgg") / "vgg16.safetensors"
    save_file(features.state_dict(prefix="features."), path)
    return features, str(path)


def test_vgg16_file_for_ssd_lists_the_missing_layers_and_the_way_out(vgg16):
    with pytest.raises(CheckpointError, match=r"lacks these layers: .*backbone\.extra.*head\..*backbone_weights"):
        DetectionTask("ssd300_vgg16", 20, weights=vgg16[1])


def test_vgg16_file_loads_as_ssds_backbone(vgg16):
    backbone = DetectionTask("ssd300_vgg16", 20, backbone_weights=vgg16[1]).net.backbone
    image = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(backbone.extra[0][:7](backbone.features(image)), vgg16[0][:30](image))


def test_mobilenet_file_loads_into_ssdlite_up_to_its_narrower_tail():
    donor = randomised(models.mobilenet_v3_large())
    torch.save(donor.state_dict(), "donor.pth")
    with pytest.warns(PrunekitWarning, match="last layers start untrained"):
        task = DetectionTask("ssdlite320_mobilenet_v3_large", 2, backbone_weights="donor.pth")
    for place in range(13):
        torch.testing.assert_close(
            task.net.backbone.features[0][place].state_dict(), donor.features[place].state_dict()
        )


def test_hub_backbone_loads_and_survives_freezing_batch_norm(monkeypatch):
    donor = randomised(models.resnet18())
    save_file(donor.state_dict(), "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: {"some/resnet18.a1": name}[repo])
    task = DetectionTask(
        num_classes=2, backbone_weights="some/resnet18.a1", frozen_batch_norm=True, frozen=["*.layer1"]
    )
    body, maps = task.net.backbone.body.train(), torch.rand(1, 256, 4, 4)
    torch.testing.assert_close(body.layer4(maps), donor.layer4(maps))
    assert [body.layer1[0].conv1.weight.requires_grad, body.layer2[0].conv1.weight.requires_grad] == [False, True]
    with pytest.raises(CheckpointError, match="Hugging Face did not give"):
        small(weights="some/other")


def hub_error(name, cause=None):
    """Made without its constructor, whose arguments differ between the hub's versions."""
    kind = getattr(huggingface_hub.errors, name)
    error = kind.__new__(kind)
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (*[hub_error("LocalEntryNotFoundError", ConnectionError("no route"))] * 2, "download failed .*no route"),
        (hub_error("EntryNotFoundError"), TimeoutError("timed out"), "download failed .*timed out"),
        (OSError(28, "No space left"), hub_error("EntryNotFoundError"), "download failed .*No space left"),
        (*[hub_error("EntryNotFoundError")] * 2, "has neither model.safetensors nor pytorch_model.bin"),
        (hub_error("RepositoryNotFoundError"), None, "no file here, and no repository"),
        (hub_error("GatedRepoError"), None, "is gated"),
    ],
    ids=["offline", "second file breaks off", "full disk", "no weights", "no repository", "gated"],
)
def test_failed_download_is_told_from_a_missing_file(first, second, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=[first, second]))
    with pytest.raises(CheckpointError, match=message):
        small(weights="some/model")


def test_torchvision_name_loads_from_its_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    donor = randomised(models.squeezenet1_1())
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: donor.state_dict())
    task = ClassificationTask("squeezenet1_1", 1000, weights="DEFAULT")
    torch.testing.assert_close(task.net.state_dict(), donor.state_dict())
    with pytest.raises(CheckpointError, match="It has: IMAGENET1K_V1"):
        ClassificationTask("squeezenet1_1", 1000, weights="COCO_V1")


def test_other_class_count_keeps_all_but_the_head():
    donor = randomised(small(7).net)
    torch.save({"state_dict": donor.state_dict(prefix="module.")}, "donor.pt")
    with pytest.warns(PrunekitWarning, match="fc starts untrained"):
        net = small(weights="donor.pt").net
    torch.testing.assert_close(net[:-1].state_dict(), donor[:-1].state_dict())
    alone = small(7, backbone_weights="donor.pt").net
    torch.testing.assert_close(alone[:-1].state_dict(), donor[:-1].state_dict())
    assert not torch.equal(alone.fc.weight, donor.fc.weight)


@pytest.mark.parametrize(
    ("arguments", "cause"), [({"depth": 2}, "larger network"), ({"widths": [8, 8, 8]}, "other sizes")]
)
def test_weights_of_a_similar_network_are_refused(arguments, cause):
    torch.save(small(model_args=arguments).state_dict(), "donor.pt")
    with pytest.raises(CheckpointError, match=cause):
        small(weights="donor.pt")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_args": {"width": 3}}, "unexpected keyword argument 'width'"),
        ({"model_args": {"pretrained": True}}, "the task's own weights"),
        ({"frozen": ["net.layer"]}, r"nearest paths are 'net\.layer\d'"),
        ({"frozen": ["net"]}, "nothing to train"),
        ({"weights": "a.pt", "backbone_weights": "b.pt"}, "not both"),
    ],
)
def test_wrong_option_is_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        small(**options)


def test_batch_norm_that_cannot_be_frozen_is_named():
    pytest.importorskip("timm")
    with pytest.warns(PrunekitWarning, match="go on training: bn1"):
        ClassificationTask("timm/lcnet_035", 2, frozen_batch_norm=True)


def test_a_network_too_large_for_memory_is_not_called_a_wrong_option():
    with pytest.raises(RuntimeError, match="allocate"):
        ClassificationTask("small_resnet", 2, model_args={"widths": [1 << 45]})
