"""`prunekit validate`: score a checkpoint on the validation split."""

from collections.abc import Sequence

from prunekit.commands.trainer_cli import build_cli


def main(argv: Sequence[str]) -> None:
    build_cli("validate", argv).run()
