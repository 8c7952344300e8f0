"""One module a subcommand, each with `main(argv)`. What they share is in `shared`."""

import argparse
from typing import NoReturn

from prunekit.errors import ConfigError

# Each is `prunekit.commands.<name>.main(argv)`, imported only when it runs.
COMMANDS = {
    "data": "detect a data set's layout, and summarise it",
    "recipes": "list the bundled recipes, or copy one out",
    "inspect": "show a model's channel groups, and why some are frozen",
    "fit": "train, prune or distil, as a recipe says",
    "validate": "score a checkpoint on the validation split",
    "test": "score a checkpoint on the test split",
    "predict": "write a checkpoint's predictions, and draw them",
    "export": "write ONNX, torch.export or safetensors",
    "report": "compare a pruned model with the dense one, in one HTML page",
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one message, like every other mistake."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"prunekit {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")
