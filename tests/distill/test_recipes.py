import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from prunekit import Delivery, DistillationCallback, Tap
from prunekit.commands.trainer_cli import build_cli
from prunekit.data import write_shapes
from prunekit.tasks import ClassificationTask, DetectionTask

ROOT = Path(__file__).parents[2]
QUIET = ["--trainer.logger=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]


def run(*configs, options=()):
    cli = build_cli("fit", [*(f"--config={ROOT / config}" for config in configs), *QUIET, *options])
    cli.run()
    return cli


def distillation_of(cli):
    return next(callback for callback in cli.trainer.callbacks if isinstance(callback, DistillationCallback))


def save(task, path):
    Path(path).parent.mkdir(parents=True)
    torch.save(task.state_dict(), path)


@pytest.fixture
def fashion():
    """Noise in Fashion-MNIST's layout, and a teacher where the recipe expects one."""
    Path("data/fashion-mnist").mkdir(parents=True)
    images = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", np.arange(20, dtype=np.uint8) % 10)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            Path(f"data/fashion-mnist/{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    teacher = ClassificationTask("small_resnet", 10)
    save(teacher, "runs/fashion_resnet8/dense.ckpt")
    return teacher


def test_classifier_recipe_distils_from_the_larger_teachers_file(fashion):
    cli = run("recipes/fashion_resnet8_narrow_distilled.yaml")
    torch.testing.assert_close(distillation_of(cli).teacher.state_dict(), fashion.state_dict())
    assert cli.model.net.fc.in_features < fashion.net.fc.in_features
    assert cli.trainer.callback_metrics["kd"] > 0


def test_fragment_and_every_option_come_through_yaml(fashion):
    term = {
        "student": {"path": "net.pool", "input": True, "key": 0},
        "teacher": {"path": "net.layer2", "call": 0},
        "loss": {"class_path": "prunekit.losses.FGDLoss", "init_args": {"channels": 32}},
        "loss_args": "tests.distill.support.boxes",
        "student_connectors": [
            {"class_path": "prunekit.connectors.ConvConnector", "init_args": {"in_channels": 64, "out_channels": 32}},
            {"class_path": "prunekit.connectors.ResizeConnector", "init_args": {"size": [4, 4]}},
            {"class_path": "prunekit.connectors.NormConnector", "init_args": {"channels": 32, "kind": "group"}},
        ],
    }
    delivery = {"teacher": {"path": "net.stem", "key": []}, "student": "net.stem", "source": "student"}
    options = {"terms": [term], "deliveries": [delivery], "detach_step": 1}
    callback = {"class_path": "prunekit.DistillationCallback", "init_args": options}
    Path("own.yaml").write_text(yaml.dump({"trainer": {"callbacks+": [callback]}}))
    cli = run("recipes/fashion_resnet8.yaml", Path("own.yaml").resolve(), "callbacks/distillation.yaml")
    assert distillation_of(cli).deliveries == [Delivery(Tap("net.stem", key=()), "net.stem", "student")]
    assert cli.trainer.callback_metrics["kd"] > 0
    assert cli.trainer.callback_metrics["distill_net.pool"] > 0


@pytest.mark.parametrize("name", ["bccd_retinanet_fisher", "coco_retinanet_r50_fisher"])
def test_fgd_recipe_differs_from_its_baseline_by_distillation_alone(name):
    plain = yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_text())
    distilled = yaml.safe_load((ROOT / f"recipes/{name}_fgd.yaml").read_text().replace(f"{name}_fgd", name))
    callbacks = distilled["trainer"]["callbacks"]
    callbacks[:] = [callback for callback in callbacks if callback["class_path"] != "prunekit.DistillationCallback"]
    assert distilled == plain


def assert_pruned_and_distilled(cli):
    plan = next(callback.plan for callback in cli.trainer.callbacks if hasattr(callback, "pruner"))
    assert plan.kept
    width = cli.model.net.backbone.fpn.layer_blocks[0][0].out_channels
    assert distillation_of(cli).terms[0].loss.student_context.pool.in_features == width
    assert 0 < cli.trainer.callback_metrics["fgd"] < float("inf")


@pytest.mark.slow
def test_bccd_recipe_runs_a_few_steps():
    write_shapes("data/bccd", train=8, val=0, test=0)
    save(DetectionTask("small_retinanet", 3), "runs/bccd_retinanet/dense.ckpt")
    options = ["--data.train_split=train", "--data.batch_size=1", "--trainer.max_epochs=5"]
    size = '--model.model_args={"min_size": 96, "max_size": 96}'
    assert_pruned_and_distilled(run("recipes/bccd_retinanet_fisher_fgd.yaml", options=[*options, size]))


@pytest.mark.slow
def test_coco_recipe_runs_a_few_steps():
    Path("data/coco/annotations").mkdir(parents=True)
    for split, count in (("train", 8), ("val", 2)):
        Path(f"data/coco/{split}2017").mkdir()
        images = [{"id": i, "file_name": f"{split}{i}.jpg", "width": 64, "height": 64} for i in range(count)]
        for image in images:
            Image.effect_noise((64, 64), 50).save(f"data/coco/{split}2017/{image['file_name']}")
        boxes = [{"id": i, "image_id": i, "category_id": 1, "bbox": [8, 8, 40, 40]} for i in range(count)]
        content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "person"}]}
        Path(f"data/coco/annotations/instances_{split}2017.json").write_text(json.dumps(content))
    # Untrained weights under frozen BatchNorm give huge features, hence the low learning rate.
    model = ["--model.weights=null", "--model.num_classes=1", "--model.lr=1e-9"]
    size = '--model.model_args={"min_size": 64, "max_size": 64}'
    options = [*model, size, "--data.num_workers=0", "--trainer.max_epochs=8", "--trainer.check_val_every_n_epoch=8"]
    assert_pruned_and_distilled(run("recipes/coco_retinanet_r50_fisher_fgd.yaml", options=options))
