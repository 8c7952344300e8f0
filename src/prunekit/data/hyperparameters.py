"""How the ready tasks and data modules record their options."""

from typing import Any


class HyperparametersMixin:
    """Lets a LightningModule or a LightningDataModule name its hyperparameters one by one."""

    def remember(self: Any, **options: Any) -> None:
        """Add to the hyperparameters, from which a checkpoint builds this module again.

        Not `save_hyperparameters()`: under LightningCLI that gives a teacher the student's arguments.
        """
        self._set_hparams(options)
        self._hparams_initial = dict(self.hparams)
