"""A LightningModule base that the Trainers and CLIs of both Lightning packages accept."""

import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from prunekit.utils.libraries import has_lightning_package


def attached_trainer(module: pl.LightningModule) -> Any:
    """The module's Trainer, or None."""
    with suppress(RuntimeError, AttributeError):
        return module.trainer
    return None


if TYPE_CHECKING or not has_lightning_package():
    EitherLightningModule = pl.LightningModule
else:
    import lightning.pytorch

    class EitherLightningModule(pl.LightningModule, lightning.pytorch.LightningModule):
        pass

    class _DefaultHook:
        """A method that nobody overrides, taken from the package of the module's Trainer.

        A Trainer finds overrides by comparing a method's code with that in its own package, and has no way to be told.
        The two packages' code differs for about twenty methods, so `lightning.pytorch` would take the other's default
        `optimizer_step` or `configure_model` for the user's.
        """

        def __init__(self, name: str) -> None:
            self.name = name

        def __get__(self, module: Any, owner: type) -> Any:
            trainer = None if module is None else attached_trainer(module)
            package = lightning.pytorch if isinstance(trainer, lightning.pytorch.Trainer) else pl
            return getattr(package.LightningModule, self.name).__get__(module, owner)

    for _name, _method in inspect.getmembers(pl.LightningModule, inspect.isfunction):
        _other = getattr(lightning.pytorch.LightningModule, _name, _method)
        if not _name.startswith("_") and _other.__code__ != _method.__code__:
            setattr(EitherLightningModule, _name, _DefaultHook(_name))
