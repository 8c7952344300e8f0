"""A LightningModule base that the Trainers and CLIs of both Lightning packages accept."""

import inspect
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

if TYPE_CHECKING or find_spec("lightning") is None:
    EitherLightningModule = pl.LightningModule
else:
    import lightning.pytorch

    class EitherLightningModule(pl.LightningModule, lightning.pytorch.LightningModule):
        pass

    class _OfTheAttachedPackage:
        """A Trainer takes the other package's default hook for the user's override, so each must meet its own."""

        def __init__(self, name: str) -> None:
            self.name = name

        def __get__(self, module: Any, owner: type) -> Any:
            trainer = None if module is None else vars(module).get("_trainer")
            package = lightning.pytorch if isinstance(trainer, lightning.pytorch.Trainer) else pl
            return getattr(package.LightningModule, self.name).__get__(module, owner)

    for _name, _method in inspect.getmembers(pl.LightningModule, inspect.isfunction):
        _twin = getattr(lightning.pytorch.LightningModule, _name, _method)
        if not _name.startswith("_") and _twin.__code__ != _method.__code__:
            setattr(EitherLightningModule, _name, _OfTheAttachedPackage(_name))
