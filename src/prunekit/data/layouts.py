"""Telling a data set's layout from its files, and reading it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from prunekit.data.catalog import Catalog, counted, first_few
from prunekit.data.formats.coco import read_coco
from prunekit.data.formats.folders import read_folders
from prunekit.data.formats.idx import read_idx
from prunekit.data.formats.voc import read_voc
from prunekit.data.formats.yolo import read_yolo
from prunekit.data.formats.yolo.config import CONFIG_SUFFIXES
from prunekit.data.listing import OTHER_IMAGE_SUFFIXES, Listing
from prunekit.errors import ConfigError, DataError
from prunekit.utils.files import PathLike


class DataFormat(NamedTuple):
    reader: Callable[[Listing], Catalog | None]
    title: str
    files: str
    data_module: str


# In the order in which they are tried: annotated images often lie in several folders too.
LAYOUTS = {
    "voc": DataFormat(read_voc, "Pascal VOC", "Pascal VOC XML files", "VOCDataModule"),
    "coco": DataFormat(read_coco, "COCO JSON", "COCO JSON file", "COCODataModule"),
    "yolo": DataFormat(read_yolo, "YOLO", "YOLO label files", "YOLODataModule"),
    "idx": DataFormat(read_idx, "IDX files", "IDX files", "IDXDataModule"),
    "folders": DataFormat(
        read_folders, "image folders", "folders of images for two or more classes", "ImageFolderDataModule"
    ),
}


def read(path: PathLike, layout: str | None = None) -> Catalog:
    """Index a data set: a folder, a COCO file or a data.yaml. `layout` is a key of `LAYOUTS`; None detects it."""
    if layout is not None and layout not in LAYOUTS:
        raise ConfigError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if "://" in str(path):
        raise DataError(f"{path} is a URL, and a data set must be a local folder. Download or mount it first.")
    root = Path(path).expanduser()
    # A path typed on one system may spell its accents otherwise than the disk of another.
    spellings = (root, Path(normalize("NFC", str(root))), Path(normalize("NFD", str(root))))
    root = next((spelling for spelling in spellings if spelling.exists()), root)
    if root.is_file():
        return _read_file(root, layout)
    if not root.is_dir():
        raise DataError(f"There is no folder or file at {root}. Check the path of the data (--data.root).")
    listing = Listing(root)
    names = [layout] if layout else list(LAYOUTS)
    for name in names:
        if catalog := LAYOUTS[name].reader(listing):
            if layout is None and name == "voc" and (others := listing.ending(".json")):
                catalog.warnings.append(f"Read as Pascal VOC; to read {first_few(others)} as COCO, name that file.")
            if layout is None and name != "yolo" and catalog.has_boxes and "data.yaml" in listing.files:
                catalog.warnings.append(f"Read as {LAYOUTS[name].title}; to read data.yaml as YOLO, name that file.")
            if unread := listing.ending(*OTHER_IMAGE_SUFFIXES):
                catalog.warnings.append(
                    f"Left out {counted(len(unread), 'image')} of a type that is not read: {first_few(unread)}. "
                    "Convert them to JPEG or PNG."
                )
            return catalog
    wanted = [LAYOUTS[name].files for name in names]
    suffixes = Counter(Path(file).suffix.lower() or "other" for file in listing.files).most_common(4)
    holds = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes) or "no"
    advice = f"`prunekit data {root}` tells its layout." if layout else "Export the labels as VOC, COCO or YOLO."
    raise DataError(f"{root} has no {', no '.join(wanted)}: it holds {holds} files. {advice}")


def _read_file(file: Path, layout: str | None) -> Catalog:
    file = file.absolute()
    if file.suffix.lower() in CONFIG_SUFFIXES and layout in (None, "yolo"):
        if catalog := read_yolo(Listing(file.parent, depth=0), only=file.name):
            return catalog
        raise DataError(f"{file} describes no YOLO boxes: it needs the keys `train` and `names`, and label files.")
    if file.suffix.lower() != ".json" or layout not in (None, "coco"):
        raise DataError(f"{file} is a file. Name the data set's folder (unpacked), a COCO .json file or a data.yaml.")
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    # The folder may be a home or a download folder, full of other things.
    catalog = read_coco(Listing(root, depth=3), only=file.relative_to(root).as_posix())
    if catalog is None:
        raise DataError(f"{file} is not a COCO file: it needs the keys 'images', 'annotations' and 'categories'.")
    return catalog
