"""One module a subcommand, each with `main(argv)`, and what they share."""

import argparse
from typing import NoReturn

from prunekit.errors import ConfigError


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one message, like every other mistake."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"prunekit {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")
