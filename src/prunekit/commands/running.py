"""The old path of `shared.example_input`."""

from prunekit.commands.shared.example_input import *  # noqa: F403
