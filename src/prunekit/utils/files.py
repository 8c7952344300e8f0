"""Reading and writing local files and URLs (through fsspec). A crash leaves the old file or the new, never a part."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from prunekit.errors import ConfigError

PathLike = str | os.PathLike[str]


def filesystem(path: PathLike) -> tuple[Any, str]:
    """The fsspec file system that holds `path`, and the path within it."""
    name = os.fspath(path)
    if "://" not in name:  # fsspec would read a "::" in a local name as a chain of protocols
        return LocalFileSystem(), os.path.expanduser(name)
    try:
        return fsspec.core.url_to_fs(name)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"fsspec cannot open {name}: {error}.") from error


def local_path(path: PathLike) -> Path | None:
    """`path` on this machine, or None for a remote URL."""
    system, name = filesystem(path)
    return Path(name) if isinstance(system, LocalFileSystem) else None


def is_file(path: PathLike) -> bool:
    system, name = filesystem(path)
    return bool(system.isfile(name))


def is_folder(path: PathLike) -> bool:
    system, name = filesystem(path)
    return bool(system.isdir(name))


def file_size(path: PathLike) -> int:
    local = local_path(path)
    system, name = filesystem(path)
    return local.stat().st_size if local else int(system.size(name))


def is_same_file(one: PathLike, other: PathLike) -> bool:
    first, second = local_path(one), local_path(other)
    return first.resolve() == second.resolve() if first and second else filesystem(one) == filesystem(other)


def file_name(path: PathLike) -> PurePosixPath:
    """The last part of a path or URL, without a URL's query, or the archive that it lies in."""
    local = local_path(path)
    return PurePosixPath(local.name if local else PurePosixPath(_innermost(path).partition("?")[0]).name)


def _innermost(url: PathLike) -> str:
    """The first link that has a path, in a chain such as `simplecache::zip://a.pt::s3://b.zip`."""
    return next(link for link in os.fspath(url).split("::") if "://" in link)


def join(folder: PathLike, name: str) -> str:
    """The path of `name` in a folder, which may be a URL. `pathlib` would turn its "//" into "/"."""
    text = os.fspath(folder)
    return f"{text.removesuffix('/')}/{name}" if "://" in text else os.path.join(text, name)


def read_bytes(path: PathLike) -> bytes:
    system, name = filesystem(path)
    return bytes(system.cat_file(name))


@contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """For readers that need a real file: `path` itself, or a download that lasts for the block."""
    if local := local_path(path):
        yield local
        return
    system, name = filesystem(path)
    with tempfile.TemporaryDirectory(prefix="prunekit-", ignore_cleanup_errors=True) as folder:
        copy = Path(folder, file_name(path))
        system.get_file(name, str(copy))
        yield copy


def check_writable(folder: PathLike) -> None:
    """Make `folder` if need be, and raise an OSError unless a file can be written in it."""
    system, name = filesystem(folder)
    system.makedirs(name, exist_ok=True)
    if local_path(folder):
        tempfile.TemporaryFile(dir=name).close()
    else:
        system.pipe_file(probe := f"{name.removesuffix('/')}/.prunekit-{os.getpid()}", b"")
        with suppress(OSError):  # a bucket may allow writing but not deleting
            system.rm_file(probe)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary local path of the same name, whose content goes to `path` if the block succeeds.

    A symbolic link is written through. An OSError from writing names `path`, also where the system names no file.
    """
    target = local_path(path)
    # A device or a pipe, such as /dev/stdout, takes the content and must not be replaced.
    is_replaced = target is not None and (target.is_file() or target.is_dir() or not target.exists())
    real = Path(os.path.realpath(target)) if target and is_replaced else None
    try:
        if real:
            real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".prunekit-", dir=real and real.parent) as folder:
            draft = Path(folder, file_name(path))
            yield draft
            if real:
                _replace(draft, real)
            elif target:
                target.write_bytes(draft.read_bytes())
            else:
                _upload(draft, path)
    except OSError as error:
        if error.filename is None or ".prunekit-" in str(error.filename):
            error.strerror = error.strerror or str(error)
            error.filename, error.filename2 = os.fspath(path), None
        raise


def _replace(draft: Path, target: Path) -> None:
    with draft.open("rb+") as written:
        os.fsync(written.fileno())
    if target.is_file():
        shutil.copymode(target, draft)
    draft.replace(target)


def _upload(draft: Path, url: PathLike) -> None:
    system, name = filesystem(url)
    if folder := name.rpartition("/")[0]:
        system.makedirs(folder, exist_ok=True)
    try:
        with system.transaction, system.open(name, "wb") as remote, draft.open("rb") as local:
            shutil.copyfileobj(local, remote)
    except NotImplementedError:  # the Hugging Face hub has no transactions, and makes one commit of a file
        system.put_file(str(draft), name)


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def free_path(path: PathLike, may_replace: Callable[[bytes], bool] | None = None) -> str:
    """For a file that the user did not name: `path`, or `name-v1.json` and so on where another file is in the way."""
    stem, suffix = os.path.splitext(candidate := os.fspath(path))
    version = 0
    while is_folder(candidate) or (is_file(candidate) and not (may_replace and may_replace(read_bytes(candidate)))):
        version += 1
        candidate = f"{stem}-v{version}{suffix}"
    return candidate
