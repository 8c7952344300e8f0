import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models

import prunekit
from prunekit import Plan
from prunekit.data import COCODataModule, VOCDataModule, write_shapes
from prunekit.errors import ConfigError, DataError
from prunekit.tasks import ClassificationTask, DetectionTask
from prunekit.tasks.optimization import make_schedule
from tests.data.files import coco, voc, voc_object, voc_xml, write
from tests.data.test_coco import with_placeholder

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TINY_SSD = {"widths": [8, 16, 16], "size": [32, 32]}
TINY_RETINANET = {"widths": [8, 8, 8, 8], "fpn_channels": 8, "norm_groups": 2, "min_size": 64, "max_size": 64}


def shapes(**options):
    return VOCDataModule(write_shapes("shapes", train=4, val=3, test=2, size=48), batch_size=2, **options)


class Oracle(DetectionTask):
    """Finds every object, on the images of even index only."""

    def predict_step(self, batch, batch_idx=0):
        rows = [(t, slice(0 if t["index"] % 2 else None)) for t in batch[1]]
        return [{"boxes": t["boxes"][own], "labels": t["labels"][own], "scores": t["area"][own]} for t, own in rows]


def test_both_lightning_packages_train_to_the_same_weights():
    pytest.importorskip("lightning")
    results = []
    for package in ("pytorch_lightning", "lightning.pytorch"):
        torch.manual_seed(0)
        task = DetectionTask("small_ssd", 3, model_args=TINY_SSD)
        trainer = import_module(package).Trainer(max_epochs=2, accumulate_grad_batches=2, **QUIET)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*overrid")
            trainer.fit(task, shapes())
        results.append((task.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("name", "arguments"), [("small_ssd", TINY_SSD), ("small_retinanet", TINY_RETINANET)])
def test_image_without_objects_is_trained_on_as_background(name, arguments):
    root = voc(a=voc_xml(), b=voc_xml(voc_object()), c=voc_xml(voc_object()))
    write(root / "ImageSets/Main/train.txt", "a\nb")
    write(root / "ImageSets/Main/val.txt", "c")
    images, targets = VOCDataModule.collate(list(VOCDataModule(root, augment=["crop", "hflip"]).dataset("train")))
    assert targets[0]["boxes"].shape == (0, 4)
    loss = sum(DetectionTask(name, 1, model_args=arguments)(images, targets).values())
    assert 0 < loss < float("inf")


@pytest.mark.slow
@pytest.mark.parametrize("name", models.list_models(models.detection))
def test_every_torchvision_detector_takes_a_step(name):
    arguments = {} if "ssd" in name else {"min_size": 64, "max_size": 64}
    if "rcnn" in name:
        arguments |= {"rpn_post_nms_top_n_test": 10, "box_batch_size_per_image": 8}
    task = DetectionTask(name, 3, model_args=arguments, lr=1e-5)
    before = [parameter.clone() for parameter in task.parameters()]
    trainer = pl.Trainer(max_epochs=1, limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0, **QUIET)
    trainer.fit(task, shapes())
    assert 0 <= trainer.callback_metrics["val_map"] <= 1
    assert not all(map(torch.equal, before, task.parameters()))


@pytest.mark.slow
def test_rank_without_detections_gives_the_map_of_one_process():
    data, figures = shapes(), []
    for options in ({"devices": 1}, {"devices": 2, "strategy": "ddp_fork"}):
        trainer = pl.Trainer(accelerator="cpu", **options, **QUIET)
        figures += trainer.validate(Oracle("small_ssd", 3, model_args=TINY_SSD), data, verbose=False)
    assert 0 < figures[0]["val_map"] < 1
    assert figures[1] == pytest.approx(figures[0])


@pytest.mark.parametrize(("samples", "ranks", "batch_size"), [(5, 2, 2), (7, 3, 2), (2, 3, 4)])
def test_accuracy_under_ddp_counts_each_sample_once(samples, ranks, batch_size):
    task = ClassificationTask("small_resnet", 6, model_args={"widths": [4]}).eval()
    images = torch.randn(samples, 1, 4, 4)
    logits = task(images).detach()
    labels = logits.argmin(1)
    labels[0] = logits[0].argmax()  # The one hit is the sample that the sampler repeats.
    trainer = pl.Trainer(accelerator="cpu", devices=ranks, strategy="ddp_fork", **QUIET)
    (figures,) = trainer.test(task, DataLoader(TensorDataset(images, labels), batch_size), verbose=False)
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert figures == pytest.approx({"test_accuracy": 1 / samples, "test_top5": 1 / samples, "test_loss": loss})


def test_model_that_counted_a_placeholder_category_keeps_its_classes():
    data = COCODataModule(coco(with_placeholder(), "set/test.json"))
    task = DetectionTask("small_ssd", 4, model_args=TINY_SSD)
    with pytest.warns(prunekit.PrunekitWarning, match="Not a class"):
        pl.Trainer(**QUIET).test(task, data, verbose=False)
    assert task.classes == ["pets", "dog", "cat", "owl"]


def test_wrong_class_count_is_refused():
    with pytest.raises(ConfigError, match=r"num_classes=4, but shapes has 3 classes \(circle"):
        pl.Trainer(max_steps=1, **QUIET).fit(DetectionTask("small_ssd", 4, model_args=TINY_SSD), shapes())


def test_checkpoint_gives_its_label_order_to_data_with_fewer_classes():
    trainer = pl.Trainer(max_steps=1, **QUIET)
    trainer.fit(DetectionTask("small_ssd", 3, model_args=TINY_SSD), shapes())
    trainer.save_checkpoint("shapes.ckpt")

    def test_on(name):
        write(voc(name, a=voc_xml(voc_object(name))) / "ImageSets/Main/test.txt", "a")
        data = VOCDataModule(name)
        pl.Trainer(**QUIET).test(DetectionTask("small_ssd", 3, model_args=TINY_SSD), data, "shapes.ckpt", False)
        return data.dataset("test")[0][1]["labels"].tolist()

    assert test_on("Triangle") == [3]
    with pytest.raises(DataError, match="not trained on: star"):
        test_on("star")


def test_pruned_checkpoint_starts_a_run_and_keeps_its_plan():
    images = torch.randn(4, 1, 8, 8)
    task = ClassificationTask("small_resnet", 3)
    prunekit.prune(task.net, images, keep=0.5)
    trainer = pl.Trainer(max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(task, DataLoader(TensorDataset(images, torch.arange(4) % 3), 4))
    trainer.save_checkpoint("pruned.ckpt", weights_only=True)
    started = ClassificationTask("small_resnet", 3, checkpoint="pruned.ckpt")
    for loaded in (started, ClassificationTask.load_from_checkpoint("pruned.ckpt")):
        assert torch.equal(loaded.eval()(images), task.eval()(images))
        assert Plan.of(loaded).kept == Plan.of(task).kept != {}


def test_accuracy_over_uneven_batches_is_that_of_all_images():
    task, images, labels = ClassificationTask("small_resnet", 8), torch.randn(23, 1, 8, 8), torch.arange(23) % 8
    (figures,) = pl.Trainer(**QUIET).test(task, DataLoader(TensorDataset(images, labels), 10), verbose=False)
    logits = task.eval()(images).detach()
    better = (logits > logits[range(23), labels][:, None]).sum(1)
    expected = [(better < 1).sum() / 23, (better < 5).sum() / 23, -logits.log_softmax(1)[range(23), labels].mean()]
    assert [figures[f"test_{name}"] for name in ("accuracy", "top5", "loss")] == pytest.approx(
        list(map(float, expected))
    )


def test_timm_classifier_by_name():
    timm = pytest.importorskip("timm")
    torch.save((donor := timm.create_model("test_resnet", num_classes=3).eval()).state_dict(), "donor.pt")
    images = torch.rand(1, 3, 32, 32)
    assert torch.equal(ClassificationTask("timm/test_resnet", 3, weights="donor.pt").eval()(images), donor(images))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("step", [0.5, 1, 0.1, 0.01]), ("cosine", [0.5, 0.853553, 0.5, 0.146447]), ("constant", [0.5, 1, 1, 1])],
)
def test_schedules(name, expected):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    schedule, rates = make_schedule(optimizer, {"schedule": name, "warmup_steps": 2, "milestones": [0.5, 0.75]}, 4), []
    for _ in range(4):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx(expected, abs=1e-6)


def test_tasks_and_data_import_in_a_project_with_its_own_lightning_py():
    Path("lightning.py").write_text("raise SystemExit('imported')")
    script = "import prunekit.tasks; from prunekit.data import VOCDataModule"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
