"""Other libraries' models, exported and then run at sizes that the export never saw."""

import pytest
import torch
from torch.export.passes import move_to_device_pass

import prunekit
from tests.exporting.test_export import in_onnxruntime

pytestmark = pytest.mark.integrations

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}


def sentences(rows, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(99, (rows, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize("is_int8", [False, True])
def test_bert_takes_any_length(is_int8):
    transformers = pytest.importorskip("transformers")
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, num_labels=8, **TINY))
    batches = [sentences(8, length) | {"labels": torch.zeros(8)} for length in (6, 15, 30)] if is_int8 else None
    written = prunekit.export(model, sentences(1, 12), "bert.onnx", dynamic_size=True, int8=batches)
    assert written.inputs["input_ids"] == written.inputs["attention_mask"] == ["batch", "input_ids_length"]
    other = sentences(3, 77)
    actual, expected = in_onnxruntime("bert.onnx", **other)["logits"], model.eval()(**other).logits
    assert (actual - expected).norm() < (0.1 if is_int8 else 1e-4) * expected.norm()


def test_a_dinov2_program_moves_to_another_device_as_the_docs_say():
    transformers = pytest.importorskip("transformers")
    model = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(image_size=28, **TINY))
    prunekit.export(model, torch.rand(1, 3, 56, 56), "dino.pt2")
    moved = move_to_device_pass(torch.export.load("dino.pt2"), "meta").module()
    assert moved(torch.rand(3, 3, 56, 56, device="meta"))["logits"].shape == (3, 2)


def test_same_padding_which_torch_export_cannot_follow_is_traced():
    model, x = pytest.importorskip("timm").create_model("test_efficientnet", pad_type="same"), torch.rand(2, 3, 97, 130)
    prunekit.export(model, torch.rand(1, 3, 64, 64), "net.onnx", dynamic_size=True)
    torch.testing.assert_close(in_onnxruntime("net.onnx", input=x)["output"], model.eval()(x), rtol=1e-3, atol=1e-5)
