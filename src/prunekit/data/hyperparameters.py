"""How the ready tasks and data modules record their options."""

from typing import Any

from prunekit.trainer.compat import set_hyperparameters


class HyperparametersMixin:
    """Lets a LightningModule or a LightningDataModule name its hyperparameters one by one."""

    def remember(self: Any, **options: Any) -> None:
        """Add to the hyperparameters, from which a checkpoint builds this module again."""
        set_hyperparameters(self, options)
