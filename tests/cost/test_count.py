import copy
import warnings

import pytest
import torch
import torchvision
from torch import nn

import prunekit
from tests.modules import Residual
from tests.oracles import leftovers, torch_macs


@pytest.mark.parametrize(
    ("name", "macs", "unit"), [("resnet50", 4089, 1e6), ("mobilenet_v2", 3008, 1e5), ("vit_b_32", 4409, 1e6)]
)
def test_known_models(name, macs, unit):
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    cost = prunekit.count(model.to_empty(device="cpu").requires_grad_(False).apply(zero), torch.zeros(2, 3, 224, 224))
    assert round(cost.macs / unit) == macs


def zero(module):
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        tensor.zero_()


@pytest.mark.parametrize(
    ("layer", "shape", "macs"),
    [
        (nn.Linear(10, 10), (10,), 100),
        (nn.Linear(10, 10), (7, 10), 100),
        (nn.Linear(10, 10), (7, 3, 10), 300),
        (nn.ConvTranspose2d(6, 3, 4, 2, 1), (4, 6, 5, 5), 7200),
        (nn.Conv2d(3, 4, 1), (3, 5, 5), 300),
        (nn.LSTM(8, 16), (5, 1, 8), 7680),
        (nn.LSTM(8, 16), (5, 3, 8), 7680),
        (nn.LSTM(8, 16), (5, 8), 7680),
        (nn.LSTM(8, 16, batch_first=True, bidirectional=True), (3, 5, 8), 2 * 7680),
        (nn.GRU(8, 16, batch_first=True), (3, 5, 8), 5 * 3 * 16 * 24),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (3, 5, 8), 5 * (4 * 64 + 2 * 5 * 8 + 2 * 128)),
        (nn.TransformerEncoderLayer(8, 2, 16), (5, 3, 8), 5 * (4 * 64 + 2 * 5 * 8 + 2 * 128)),
    ],
)
def test_macs_are_per_sample_whatever_the_batch(layer, shape, macs):
    cost = prunekit.count(layer, torch.zeros(shape))
    assert (cost.macs, cost.flops) == (macs, 2 * macs)


@pytest.fixture
def kernels_as_on_mps():
    """There `linear` and LSTM do not arrive as matrix products, but as kernels of their own."""

    def lstm(x, state, weights, *options):
        return x.new_zeros(*x.shape[:-1], state[0].shape[-1]), *map(torch.clone, state)

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("linear", lambda x, weight, bias=None: x @ weight.T + (0 if bias is None else bias), "CPU")
        library.impl("lstm.input", lstm, "CPU")
        yield


@pytest.mark.parametrize(
    ("layer", "macs"),
    [
        (nn.Linear(8, 10), 5 * 80),
        (nn.LSTM(8, 16, batch_first=True), 7680),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 5 * (4 * 64 + 2 * 5 * 8 + 2 * 128)),
    ],
    ids=["linear", "lstm", "transformer"],
)
def test_count_does_not_depend_on_the_devices_kernels(layer, macs, request):
    here = prunekit.count(layer, torch.zeros(3, 5, 8))
    request.getfixturevalue("kernels_as_on_mps")
    there = prunekit.count(layer, torch.zeros(3, 5, 8))
    assert (there.macs, there.activations) == (macs, here.activations)


def test_budget_is_met_where_linear_has_a_kernel_of_its_own(kernels_as_on_mps):
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
    prunekit.prune(model, torch.zeros(1, 1, 2, 2), keep=0.55)
    assert model[2].out_features == 32


def test_shared_layer_has_its_parameters_once_and_its_macs_once_a_call():
    conv = nn.Conv2d(4, 4, 1)
    cost = prunekit.count(nn.Sequential(nn.Sequential(conv), *[conv] * 4), torch.zeros(2, 4, 3, 3))
    assert (cost.params, cost.macs, cost.activations) == (20, 5 * 16 * 9, 5 * 36)
    assert cost.layers["0.0"].macs == cost.macs


def test_list_is_one_argument_and_its_first_image_is_counted():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)
    images = [torch.rand(3, 40, 40)] * 3
    assert prunekit.count(model, images).macs == torch_macs(model, images[:1])


def test_tuple_and_dict_are_arguments():
    layer, x = nn.Bilinear(3, 4, 5), (torch.zeros(2, 3), torch.zeros(2, 4))
    assert prunekit.count(layer, x).macs == prunekit.count(layer, {"input1": x[0], "input2": x[1]}).macs == 60


def test_count_leaves_no_mark():
    model = nn.Sequential(Residual(), nn.Dropout())
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prunekit.count(model, torch.ones(2, 3, 6, 6))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(module.training for module in model.modules())
    assert not leftovers(model)


def test_input_that_does_not_fit_is_named():
    with pytest.raises(prunekit.PrunekitError, match=r"does not run on an input of shape \[\[1, 5, 6, 6\]\]"):
        prunekit.count(Residual(), torch.zeros(1, 5, 6, 6))


@pytest.mark.parametrize("resource", ["flops", "params", "activations"])
def test_budget_is_met_in_each_resource(resource):
    model, x = Residual(width=32), torch.zeros(1, 3, 6, 6)
    dense = getattr(prunekit.count(model, x), resource)
    prunekit.prune(model, x, keep=0.5, resource=resource, round_to=1)
    assert 0.47 <= getattr(prunekit.count(model, x), resource) / dense <= 0.5
