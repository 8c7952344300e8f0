"""Finding the image that a list's entry names."""

from collections.abc import Sequence
from functools import cached_property

from prunekit.data.listing import image_stem
from prunekit.data.names import name_key, split_of_folders


def _parts(name: str) -> list[str]:
    *folders, base = name_key(name).replace("\\", "/").split("/")
    return [*(folder for folder in folders if folder not in ("", ".")), image_stem(base.removesuffix(".xml"))]


class ImageIndex:
    """Images by every ending of their paths, with or without the extension: `1`, `cat/1`, `train/cat/1.jpg`."""

    def __init__(self, images: Sequence[str]) -> None:
        self.images = images

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for image in self.images:
            parts = _parts(image)
            for first in range(len(parts)):
                index.setdefault("/".join(parts[first:]), []).append(image)
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return {name_key(folder) for folder in {image.split("/")[-2] for image in self.images if "/" in image}}

    def matches(self, name: str) -> list[str]:
        """Folders from another machine are dropped, but not one of these: a missing `cat/1` is not `dog/1`."""
        parts = _parts(name)
        for first, part in enumerate(parts):
            if found := self._by_ending.get("/".join(parts[first:])):
                return found
            if first == len(parts) - 2 and part in self._folders:
                break
        return []

    def best_matches(self, name: str, list_file: str, split: str | None) -> list[str]:
        """`matches`, narrowed to the list's own folder, to its split, and to the name's exact spelling."""
        found, folder = self.matches(name), list_file[: list_file.rfind("/") + 1]
        for fits in (
            lambda image: image == folder + name,
            lambda image: image.startswith(folder),
            lambda image: split is not None and split_of_folders(image.split("/")[:-1]) == split,
            lambda image: image.endswith(name),
        ):
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        return found
