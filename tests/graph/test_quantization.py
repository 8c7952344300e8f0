import pytest
from torch import nn

import prunekit
from tests.graph.test_coupling import Around, X, conv, reason
from tests.modules import Classifier, fit

pytestmark = pytest.mark.filterwarnings("ignore")
quantization = pytest.importorskip("torch.ao.quantization")


def network():
    layers = conv(3, 16), nn.ReLU(), conv(16, 16), conv(16, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig()
    return model


@pytest.mark.parametrize("prepare", ["prepare_qat", "prepare"])
def test_model_prepared_for_quantisation_is_told_to_prune_first(prepare):
    with pytest.raises(prunekit.PrunekitError, match=r"prepared for quantisation.*Prune first"):
        prunekit.prune(getattr(quantization, prepare)(network()), X)


def test_callback_says_the_same():
    with pytest.raises(prunekit.PrunekitError, match=r"prepared for quantisation.*Prune first"):
        fit(Classifier(quantization.prepare_qat(network())), prunekit.GroupFisherPruningCallback(), max_epochs=9)


def test_pruned_model_can_then_be_prepared():
    model = network()
    prunekit.prune(model, X, keep=0.5)
    prepared = quantization.prepare_qat(model)
    prepared(X).sum().backward()
    assert len(prepared[1].weight_fake_quant.scale) == prepared[1].out_channels == 8


def test_frozen_teacher_may_be_quantised():
    teacher = quantization.prepare_qat(network()).requires_grad_(False)
    assert reason(Around(lambda m, x: x, teacher=teacher)) is None
