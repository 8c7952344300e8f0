"""What the ready data modules share."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset

from prunekit.data import layouts
from prunekit.data.catalog import Catalog, Sample, first_few
from prunekit.data.images import image_faults
from prunekit.data.listing import Listing
from prunekit.data.names import name_key
from prunekit.data.splits import SplitNames, choose_splits
from prunekit.errors import ConfigError, DataError, escape_controls, nearest, warn
from prunekit.trainer.compat import set_hyperparameters
from prunekit.utils.files import PathLike
from prunekit.utils.libraries import has_lightning_package
from prunekit.utils.options import check_whole

if TYPE_CHECKING or not has_lightning_package():
    _LightningDataModule = pl.LightningDataModule
else:
    import lightning.pytorch

    class _LightningDataModule(pl.LightningDataModule, lightning.pytorch.LightningDataModule):
        """Each package's Trainer and CLI accept only their own class."""


class HyperparametersMixin:
    """Lets a LightningModule or a LightningDataModule name its hyperparameters one by one."""

    def remember(self: Any, **options: Any) -> None:
        """Add to the hyperparameters, from which a checkpoint builds this module again."""
        set_hyperparameters(self, options)


class ReadyDataModule(HyperparametersMixin, _LightningDataModule):
    """Builds the four loaders from a folder. Nothing is read before it is asked for.

    Args:
        root: The data set's folder, one COCO JSON file, or a YOLO data.yaml.
        train_split: One name or several; by default `train`, or else `trainval`.
        val_split: By default `val`; where there is none, a tenth of the training images.
        test_split: By default `test`.
        val_fraction: Hold this share of the training split out for validation, in place of `val_split`.
        split_seed: Decides which images are held out.
        predict_images: An image, or a folder of them, to predict on in place of the test split.
        batch_size: Images a step on each device.
        num_workers: Loader processes.
    """

    layout: str | None = None
    collate: Callable[[Any], Any] | None = None

    def __init__(
        self,
        root: PathLike | None = None,
        *,
        train_split: SplitNames = None,
        val_split: SplitNames = None,
        test_split: SplitNames = None,
        val_fraction: float | None = None,
        split_seed: int = 0,
        predict_images: PathLike | None = None,
        batch_size: int = 4,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        check_whole("batch_size", batch_size, least=1)
        check_whole("num_workers", num_workers, least=0)
        self._log_hyperparams = False
        self._model_classes: list[str] | None = None
        self._checked: set[str] = set()
        self.remember(
            root=root and os.fspath(root),
            train_split=train_split,
            val_split=val_split,
            test_split=test_split,
            val_fraction=val_fraction,
            split_seed=split_seed,
            predict_images=predict_images and os.fspath(predict_images),
            batch_size=batch_size,
            num_workers=num_workers,
        )

    def build_dataset(self, samples: Sequence[Sample], labels: np.ndarray, training: bool) -> Dataset:
        """`labels` gives the model's label for each of the catalog's."""
        raise NotImplementedError

    @cached_property
    def catalog(self) -> Catalog:
        if not self.hparams["root"]:
            raise ConfigError(f"{type(self).__name__} needs the data set's folder: give root (--data.root).")
        catalog = layouts.read(self.hparams["root"], self.layout)
        if not catalog.has_images:
            raise DataError(f"{self.hparams['root']} has annotations but none of their images. Put them below it.")
        for message in catalog.warnings:
            warn(escape_controls(message))
        return catalog

    @cached_property
    def splits(self) -> dict[str, list[Sample]]:
        options = self.hparams
        return choose_splits(
            self.catalog,
            train=options["train_split"],
            val=options["val_split"],
            test=options["test_split"],
            val_fraction=options["val_fraction"],
            seed=options["split_seed"],
        )

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of their labels."""
        return self._model_classes or self.catalog.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def use_classes(self, names: Sequence[str]) -> None:
        """Number the labels as a trained model does, which may know more classes, or know them in another order."""
        self._model_classes = list(names)

    def match_class_count(self, count: int) -> None:
        """For a model that counted a COCO file's placeholder categories as classes, number the labels with them."""
        declared = self.catalog.declared_classes
        if declared and len(declared) == count != self.num_classes:
            self.use_classes(declared)

    def model_labels(self) -> np.ndarray:
        """For each class of the catalog, its index in `classes`; -1 for an unused one that the model lacks."""
        positions = {name_key(name): position for position, name in enumerate(self.classes)}
        exact = {name: position for position, name in enumerate(self.classes)}  # YOLO may number both `a` and `A`
        counts = self.catalog.class_counts()
        if unknown := [name for name, count in counts.items() if count and name_key(name) not in positions]:
            raise DataError(
                f"{self.hparams['root']} has classes that the model was not trained on: {first_few(unknown)}. It knows "
                f"{first_few(self.classes, 10)}. To learn new classes, pass its file as `weights`."
            )
        return np.array([exact.get(name, positions.get(name_key(name), -1)) for name in counts], int)

    def dataset(self, split: str) -> Any:
        """The `train` (augmented), `val`, `test` or `predict` images."""
        if split == "predict" and self.hparams["predict_images"]:
            return self.build_dataset(_images_to_predict(Path(self.hparams["predict_images"])), np.zeros(0, int), False)
        name = "test" if split == "predict" else split
        if not self.splits[name]:
            other = ", or give --data.predict_images" if split == "predict" else ""
            raise DataError(
                f"{self.hparams['root']} has no {name} images; its splits are: "
                f"{first_few(self.catalog.splits, 20) or 'none'}. Name one with --data.{name}_split{other}."
            )
        self._check_images(name)
        return self.build_dataset(self.splits[name], self.model_labels(), split == "train")

    def _check_images(self, split: str) -> None:
        """Name damaged images now, not in the middle of an epoch. Validation's are checked with training's."""
        names = [name for name in (("train", "val") if split == "train" else (split,)) if name not in self._checked]
        samples = [sample for name in names for sample in self.splits[name]]
        if self.catalog.layout != "idx" and (faults := image_faults(samples)):
            more = f" {len(faults):,} images have faults: `prunekit data` lists them." if len(faults) > 1 else ""
            raise DataError(faults[0] + more)
        self._checked.update(names)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._loader("predict")

    def _loader(self, split: str) -> DataLoader:
        dataset = self.dataset(split)
        batch_size, workers = self.hparams["batch_size"], self.hparams["num_workers"]
        training = split == "train"
        processes = self.trainer.world_size if self.trainer else 1
        return DataLoader(
            dataset,
            batch_size=batch_size,
            shuffle=training,
            # BatchNorm cannot train on a last batch of one image whose maps have shrunk to 1x1.
            drop_last=training and len(dataset) > batch_size * processes,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            collate_fn=type(self).collate,
        )


def check_augmentations(names: Sequence[str], known: Sequence[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise ConfigError(f"Unknown augmentation {name!r}. Nearest: {nearest(name, known)}.")
    return list(names)


def _images_to_predict(path: Path) -> list[Sample]:
    path = path.expanduser()
    if path.is_file():
        return [Sample(path, path.name, np.zeros(0, int))]
    if not path.is_dir() or not (images := Listing(path).images):
        raise DataError(f"There is no image at or under {path}. Check predict_images.")
    return [Sample(path / file, file, np.zeros(0, int)) for file in images]
