"""Telling a data set's layout from its files, and reading it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unicodedata import normalize

from prunekit.data.coco import read_coco
from prunekit.data.folders import read_folders
from prunekit.data.idx import read_idx
from prunekit.data.listing import Listing
from prunekit.data.records import Catalog, some
from prunekit.data.voc import read_voc
from prunekit.errors import ConfigError, DataError
from prunekit.utils.files import PathLike

# In the order in which they are tried: annotated images often lie in several folders too.
READERS: dict[str, tuple[Callable[[Listing], Catalog | None], str]] = {
    "voc": (read_voc, "Pascal VOC XML files"),
    "coco": (read_coco, "COCO JSON file"),
    "idx": (read_idx, "IDX files"),
    "folders": (read_folders, "folders of images for two or more classes"),
}


def read(path: PathLike, layout: str | None = None) -> Catalog:
    """Index the data set in a folder, or in one COCO file. `layout` is a key of `READERS`; None detects it."""
    if layout is not None and layout not in READERS:
        raise ConfigError(f"layout must be one of {', '.join(READERS)}, not {layout!r}.")
    root = Path(path).expanduser()
    # A path typed on one system may spell its accents otherwise than the disk of another.
    spellings = (root, Path(normalize("NFC", str(root))), Path(normalize("NFD", str(root))))
    root = next((spelling for spelling in spellings if spelling.exists()), root)
    if root.is_file():
        return _read_file(root, layout)
    if not root.is_dir():
        raise DataError(f"There is no folder or file at {root}. Check the path of the data (--data.root).")
    listing = Listing(root)
    for name in [layout] if layout else READERS:
        if catalog := READERS[name][0](listing):
            if layout is None and name == "voc" and (others := listing.ending(".json")):
                catalog.warnings.append(f"Read as Pascal VOC; to read {some(others)} as COCO, name that file.")
            return catalog
    wanted = [READERS[layout][1]] if layout else [what for _, what in READERS.values()]
    suffixes = Counter(Path(file).suffix.lower() or "other" for file in listing.files).most_common(4)
    holds = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes) or "no"
    advice = f"`prunekit data {root}` tells its layout." if layout else "Export the labels as Pascal VOC or COCO."
    raise DataError(f"{root} has no {', no '.join(wanted)}: it holds {holds} files. {advice}")


def _read_file(file: Path, layout: str | None) -> Catalog:
    if file.suffix.lower() != ".json" or layout not in (None, "coco"):
        raise DataError(f"{file} is a file. Name the data set's folder (unpacked), or one COCO .json file.")
    file = file.absolute()
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    # The folder may be a home or a download folder, full of other things.
    catalog = read_coco(Listing(root, depth=3), only=file.relative_to(root).as_posix())
    if catalog is None:
        raise DataError(f"{file} is not a COCO file: it needs the keys 'images', 'annotations' and 'categories'.")
    return catalog
