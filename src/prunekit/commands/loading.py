"""The old path of `shared.loading`."""

from prunekit.commands.shared.loading import *  # noqa: F403
