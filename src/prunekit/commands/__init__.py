"""The subcommands. Each that is more than a call of the Trainer has a module with `main(argv)`."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from prunekit.errors import ConfigError

COMMANDS = {
    "data": "detect a data set's layout, and summarise it",
    "recipes": "list the bundled recipes, or copy one out",
    "inspect": "show a model's channel groups, and why some are frozen",
    "sweep": "prune to several budgets, and compare their time and metrics",
    "fit": "train, prune or distil, as a recipe says",
    "validate": "score a checkpoint on the validation split",
    "test": "score a checkpoint on the test split",
    "predict": "write a checkpoint's predictions, and draw them",
    "export": "write ONNX, torch.export or safetensors",
    "report": "compare a pruned model with the dense one, in one HTML page",
}


def run(command: str, argv: Sequence[str]) -> None:
    """Imports only what the command needs: `data` and `recipes` start without torch."""
    if command in ("fit", "validate", "test"):
        import_module(f"{__name__}.trainer_cli").build_cli(command, argv).run()
    else:
        import_module(f"{__name__}.{command}").main(argv)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one message, like every other mistake."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"prunekit {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")
