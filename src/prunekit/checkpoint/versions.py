"""The version that every stored file and state carries."""

from prunekit.errors import CheckpointError

VERSION = 3


def check_version(version: object, newest: int, source: str) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{source} has no valid format version (found {version!r}), so it is damaged.")
    if version > newest:
        raise CheckpointError(
            f"{source} has format version {version}, and this prunekit reads up to {newest}. Upgrade prunekit."
        )
