"""The callbacks that the command line adds to a recipe's own."""

import pytorch_lightning as pl

from prunekit.callbacks.base import PrunekitCallback
from prunekit.errors import CheckpointError
from prunekit.utils.files import is_file, join, write_text


class RequireLastCheckpoint(PrunekitCallback):
    """Stops a run for which Lightning found no last checkpoint, since it would score the starting weights."""

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise CheckpointError(
                "--ckpt_path last finds no checkpoint. Give the file's path, or the recipe of a run whose "
                "ModelCheckpoint has a dirpath and save_last: true."
            )

    on_test_start = on_predict_start = on_validation_start


class SaveRecipe(PrunekitCallback):
    """Writes the whole configuration beside the logs. Lightning's own callback cannot be sent to spawned ranks."""

    def __init__(self, text: str) -> None:
        self.text = text

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        folder = trainer.log_dir  # Every rank must ask: it is a broadcast.
        if trainer.is_global_zero and folder:
            # Without a logger this is the working folder, where config.yaml may be the user's own recipe.
            name = "config.last_run.yaml" if is_file(join(folder, "config.yaml")) else "config.yaml"
            write_text(join(folder, name), self.text)
