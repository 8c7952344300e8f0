"""Prunes and distils an Ultralytics YOLO detector, and writes a file that Ultralytics opens without prunekit.

    python prune_yolo.py best.pt --keep 0.5 --epochs 30
    python prune_yolo.py best.pt --data data.yaml --imgsz 640 --batch 16

The data, image size, batch size and augmentation default to those that the model was trained with.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils import DEFAULT_CFG_DICT

from prunekit import AutoPruningCallback, DistillationCallback
from prunekit.errors import ConfigError, PrunekitError

# As in the last epochs of Ultralytics' own training, which fine-tuning continues.
WHOLE_IMAGES = {"mosaic": 0.0, "mixup": 0.0, "cutmix": 0.0, "copy_paste": 0.0}


class YOLOModule(pl.LightningModule):
    """Trains Ultralytics' network with its own loss."""

    def __init__(self, net: torch.nn.Module, lr: float) -> None:
        super().__init__()
        self.net, self.lr = net.train(), lr
        for name, parameter in net.named_parameters():  # Ultralytics saves them all frozen
            parameter.requires_grad_(".dfl." not in name)  # a constant that decodes the boxes

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> torch.Tensor:
        images = batch["img"].float() / 255
        losses, _ = self.net.loss(batch, self.net(images))
        loss = losses.sum() / len(images)
        self.log("loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=5e-4)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(10 * (i + 1), steps - i) / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def prune_yolo(
    weights: str | Path,
    output: str | Path = "pruned.pt",
    keep: float = 0.5,
    epochs: int = 30,
    lr: float = 1e-3,
    **settings: Any,
) -> YOLO:
    """Prune the model in `weights` to `keep` of its FLOPs. `settings` are Ultralytics' own, of the data and loss."""
    if Path(output).suffix != ".pt":
        raise ConfigError(f"Ultralytics opens weights by their suffix: {output} must end in .pt.")
    if Path(output).resolve() == Path(weights).resolve():
        raise ConfigError(f"Writing {output} would replace the weights that are pruned. Choose another --output.")
    # The head also returns its input maps, of which the loss reads only the height and width.
    callbacks = [AutoPruningCallback(keep, ignore_outputs=["*feats*"]), DistillationCallback()]
    model = YOLO(weights)
    net, saved_args = model.model, model.model.args
    trained_with = {key: value for key, value in model.ckpt.get("train_args", {}).items() if key in DEFAULT_CFG_DICT}
    net.args = cfg = get_cfg(overrides=trained_with | WHOLE_IMAGES | {"task": model.task} | settings)
    loader = training_loader(cfg, classes=len(net.names))
    Path(output).parent.mkdir(parents=True, exist_ok=True)

    trainer = pl.Trainer(
        max_epochs=epochs,
        callbacks=callbacks,
        devices=1,
        gradient_clip_val=10,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(YOLOModule(net, lr), loader)

    net.args, net.criterion = saved_args, None
    model.ckpt = {"train_args": vars(cfg)}  # without the dense model's metrics and optimizer
    model.save(output)
    return YOLO(output)


def training_loader(cfg: Any, classes: int) -> DataLoader:
    if not cfg.data:
        raise ConfigError("The weights do not name the data that they were trained on. Pass --data data.yaml.")
    data = check_det_dataset(cfg.data, autodownload=False)
    if data["nc"] != classes and not cfg.single_cls:
        raise ConfigError(f"The model has {classes} classes and {cfg.data} has {data['nc']}. Train it on these first.")
    if cfg.batch < 1:
        raise ConfigError("The model was trained with an automatic batch size. Pass one, such as --batch 16.")
    images = build_yolo_dataset(cfg, data["train"], cfg.batch, data)
    if cfg.rect and (images.batch_shapes != images.batch_shapes[0]).any():  # shuffling would mix the shapes
        images = build_yolo_dataset(get_cfg(cfg, {"rect": False}), data["train"], cfg.batch, data)
    return DataLoader(images, int(cfg.batch), shuffle=True, num_workers=cfg.workers, collate_fn=images.collate_fn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("weights")
    kinds = {"output": str, "keep": float, "epochs": int, "lr": float, "data": str, "imgsz": int, "batch": int}
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind)
    try:
        print(f"Wrote {prune_yolo(**vars(parser.parse_args())).ckpt_path}")
    except (PrunekitError, FileNotFoundError) as error:
        print(f"prune_yolo.py: error: {error}", file=sys.stderr)
        sys.exit(2)
