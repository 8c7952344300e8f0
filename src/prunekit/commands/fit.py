"""`prunekit fit`: train, prune or distil, as a recipe says."""

from collections.abc import Sequence

from prunekit.commands.trainer_cli import build_cli


def main(argv: Sequence[str]) -> None:
    build_cli("fit", argv).run()
