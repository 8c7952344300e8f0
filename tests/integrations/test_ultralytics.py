import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import prunekit
from prunekit.commands.recipes import bundled
from prunekit.errors import ConfigError
from prunekit.surgery import regrow
from prunekit.utils.nested import tensors_in
from tests.test_docs import ROOT, examples

pytestmark = pytest.mark.integrations


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    """Ultralytics' `YOLO`, with settings of its own, and kept off the network."""
    config = tmp_path_factory.mktemp("ultralytics")
    (config / "Ultralytics").mkdir()
    (config / "Ultralytics" / "Arial.ttf").touch()  # it fetches this font even when offline; nothing is plotted
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(config)}.items():
            patch.setenv(name, value)
        ultralytics = pytest.importorskip("ultralytics")
        ultralytics.settings.update(sync=False)
        yield ultralytics.YOLO


def settle_norms(net, images):
    """With their first statistics, the norms let the input fade away before the head, and any two networks agree."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.uniform_(norm.weight, 0.2, 0.6)
    with torch.no_grad():
        net.train()(images)
    return net.eval()


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_a_pruned_yolo_survives_its_own_save_and_export(yolo, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, images = yolo(f"{name}.yaml"), torch.rand(8, 3, 64, 64)
    net, dense = model.model, copy.deepcopy(model.model)
    prunekit.prune(settle_norms(net, images), images[:1], keep=0.5, round_to=8, ignore_outputs=["*feats*"])
    settle_norms(net, images)

    assert prunekit.count(net, images).flops <= prunekit.count(dense, images).flops / 2
    widths = {path: layer.out_channels for path, layer in net.named_modules() if isinstance(layer, nn.Conv2d)}
    assert [path for path, width in widths.items() if width % 8 and ".dfl." not in path] == []
    necks = [[level.shape[1] for level in each.eval()(images)[1]["feats"]] for each in (net, dense)]
    assert all(ours < theirs for ours, theirs in zip(*necks, strict=True))

    model.save("pruned.pt")
    assert not [x for x in torch.serialization.get_unsafe_globals_in_checkpoint("pruned.pt") if "prunekit" in x]
    loaded, expected = yolo("pruned.pt"), net.half().float()(images)[0].detach()
    assert (expected[0] - expected[1]).abs().max() > 0.1
    torch.testing.assert_close(loaded.model(images)[0], expected)

    session = onnxruntime.InferenceSession(loaded.export(format="onnx", imgsz=64, batch=8, simplify=False))
    (output,) = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose"])
def test_masks_and_keypoints_survive_the_automatic_cut_and_the_librarys_save_and_export(yolo, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, images = yolo(f"{name}.yaml"), torch.rand(32, 3, 64, 64)
    dense = copy.deepcopy(net := settle_norms(model.model, images))
    prunekit.prune(net, images[:1], keep=0.6, data=images.split(8), ignore_outputs=["*feats*"])
    assert prunekit.count(net, images).flops <= 0.6 * prunekit.count(dense, images).flops

    model.save("pruned.pt")
    file = yolo("pruned.pt").export(format="onnx", imgsz=64, batch=32, simplify=False)
    found = map(torch.from_numpy, onnxruntime.InferenceSession(file).run(None, {"images": images.numpy()}))
    for output, ours, theirs in zip(
        found, *(tensors_in(x(images)[0]) for x in (net.half().float(), dense)), strict=True
    ):
        assert output.shape == theirs.shape
        torch.testing.assert_close(output, ours.detach(), rtol=1e-2, atol=1e-2)


def test_the_guide_runs_and_its_file_is_never_rebuilt_dense(yolo, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    namespace = {"__name__": "__main__"}
    for example in examples(ROOT / "docs" / "guides" / "ultralytics.md"):
        exec(compile(example, "ultralytics.md", "exec"), namespace)

    assert not [x for x in torch.serialization.get_unsafe_globals_in_checkpoint("pruned.pt") if "prunekit" in x]
    assert yolo("pruned.pt").model.model[-1].dfl.conv.weight.flatten().tolist() == list(range(16))
    with pytest.raises(KeyError, match="would rebuild it dense"):
        yolo("pruned.pt").train(epochs=1, amp=False, **namespace["settings"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Pass --data"),
        ({"data": "two.yaml"}, "has 80 classes and two.yaml has 2"),
        ({"data": "two.yaml", "single_cls": True, "batch": -1}, "automatic batch size"),
        ({"keep": 50}, "keep"),
        ({"output": "runs/half"}, "must end in .pt"),
    ],
)
def test_the_recipe_refuses_settings_that_do_not_fit(yolo, settings, message):
    yolo("yolov8n.yaml").save("dense.pt")
    Path("images").mkdir()
    Path("two.yaml").write_text("train: images\nval: images\nnames: [cat, dog]\n")
    with pytest.raises(ConfigError, match=message):
        runpy.run_path(str(bundled()["prune_yolo.py"]))["prune_yolo"]("dense.pt", **settings)


def test_a_model_that_prune_cut_is_never_rebuilt_dense_and_a_regrown_one_is(yolo):
    model = yolo("yolov8n.yaml")
    dense_yaml = copy.deepcopy(model.model.yaml)
    prunekit.prune(model.model, torch.rand(1, 3, 64, 64), ignore_outputs=["*feats*"])
    model.save("pruned.pt")
    Path("images").mkdir()
    Path("data.yaml").write_text("train: images\nval: images\nnames: [cat]\n")
    with pytest.raises(KeyError, match="would rebuild it dense"):
        yolo("pruned.pt").train(data="data.yaml", epochs=1, amp=False, project=str(Path("runs").resolve()))
    regrow(model.model)
    assert model.model.yaml == dense_yaml
