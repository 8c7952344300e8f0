"""Measurements on disk. A file that is damaged, or cannot be written, only costs the time to measure again."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from prunekit.utils.files import write_text


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _path(key: Any) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("PRUNEKIT_CACHE") or caches / "prunekit")
    return Path(os.path.expanduser(root), "latency", f"{digest(key)[:32]}.json")


def read(key: Any) -> Any:
    """What `write` stored under this key, or None."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        entry = json.loads(_path(key).read_bytes())
        if entry["digest"] == digest([key, entry["value"]]):
            return entry["value"]
    return None


def write(key: Any, value: Any) -> None:
    with suppress(OSError):
        write_text(_path(key), json.dumps({"digest": digest([key, value]), "value": value}))
