"""Modules that read their version from a `state_dict`: torchvision's MNASNet refuses one without it."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from prunekit import DistillationCallback, load_pruned
from prunekit.errors import CheckpointError, PrunekitWarning
from prunekit.tasks import ClassificationTask
from prunekit.tasks.weights import load_network
from tests.modules import Classifier, fit


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, path = models.mnasnet0_5(num_classes=4), tmp_path_factory.mktemp("weights") / "net.safetensors"
    save_file(net.state_dict(), path)
    return net, path


def test_load_pruned(saved):
    net, path = saved
    torch.testing.assert_close(load_pruned(models.mnasnet0_5(num_classes=4), path).state_dict(), net.state_dict())


def test_first_weights_for_other_classes(saved):
    net, path = saved
    with pytest.warns(PrunekitWarning, match="another number of classes"):
        task = ClassificationTask("mnasnet0_5", 3, weights=str(path))
    torch.testing.assert_close(task.net.layers.state_dict(), net.layers.state_dict())


def test_an_unknown_key_is_named(saved):
    state = {**saved[0].state_dict(), "other.weight": torch.ones(1)}
    with pytest.raises(CheckpointError, match="has no other"):
        load_network(models.mnasnet0_5(num_classes=4), state, "The file", list)


def test_keys_of_an_older_torchvision_are_still_renamed():
    old, new = (models.VisionTransformer(8, 4, 1, 1, 8, 16) for _ in range(2))
    state = old.state_dict()
    state = {key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): state[key] for key in state}
    load_network(new, state, "The file", list)
    torch.testing.assert_close(new.state_dict(), old.state_dict())


class Versioned(nn.Sequential):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        assert metadata["version"] == 2
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_the_default_teacher_is_made_and_resumed(tmp_path):
    def module():
        return Classifier(Versioned(nn.Flatten(), nn.Linear(3, 4)))

    data, first, second = [(torch.randn(4, 3), torch.arange(4))] * 2, module(), DistillationCallback()
    dense = first.net[1].weight.detach().clone()
    fit(first, DistillationCallback(), data=data, max_steps=2).save_checkpoint(tmp_path / "last.ckpt")
    fit(module(), second, data=data, max_steps=4, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(second.state_dict()["teacher"]["net.1.weight"], dense)
