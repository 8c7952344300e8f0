"""The old path of `shared.trainer_cli`."""

from prunekit.commands.shared.trainer_cli import *  # noqa: F403
