"""Pascal VOC: one XML file an image, and optional lists of splits."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from lxml import etree

from prunekit.data.catalog import BoxTable, Catalog, Sample, attach_boxes, counted, first_few
from prunekit.data.images import image_size
from prunekit.data.listing import Listing, image_stem
from prunekit.data.lists.splits import add_listed_splits
from prunekit.data.names import merge_classes, name_key, normalize_name, split_of_file, split_of_folders, unique_stems
from prunekit.data.text import parse_flag, parse_number, read_bytes, read_lines, stated_size
from prunekit.errors import DataError

MAX_XML_BYTES = 16 << 20
MAX_XML_DEPTH = 64

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Not XML, but common: blank lines before the declaration, and .NET's "utf-16" at the top of a single-byte file.
_INVALID_START = re.compile(rb"""(?i)\A(?:\xef\xbb\xbf(?=\s))?\s*(?:<\?xml[^>]*["']utf-16["'][^>]*>)?""")
_FLAGGED = re.compile(r"(.*[^\s,;])[\s,;]+[-+]?[01](?:\.0)?")
_TOO_DEEP = f"its elements are over the limit of {MAX_XML_DEPTH} deep"
_is_too_deep = etree.XPath("/*" * (MAX_XML_DEPTH + 1))


@dataclass
class _Annotation:
    file: str
    image_name: str
    size: tuple[int, int] | None
    objects: list[tuple[str, list[float], bool]]
    image: str | None = None


def read_voc(listing: Listing) -> Catalog | None:
    """None where the folder has no VOC annotation."""
    root, warnings = listing.root, []
    parsed = {file: _parse(root, file) for file in listing.ending(".xml")}
    annotations = [annotation for annotation in parsed.values() if annotation]
    if not annotations:
        return None
    if others := [file for file, annotation in parsed.items() if not annotation]:
        warnings.append(
            f"Skipped {counted(len(others), 'XML file')} with no <annotation> at the top: {first_few(others)}."
        )
    annotations = _pair_with_images(listing, annotations, warnings)

    uses = Counter(name for annotation in annotations for name, _, _ in annotation.objects)
    classes, labels = merge_classes({name: uses[name] for name in sorted(uses, key=name_key)}, warnings)
    files = [annotation.file for annotation in annotations]
    samples = [
        Sample(root / (annotation.image or Path(annotation.file).stem), name, np.zeros(0, int), size=annotation.size)
        for annotation, name in zip(annotations, unique_stems(files), strict=True)
    ]

    rows = [(index, *found) for index, annotation in enumerate(annotations) for found in annotation.objects]
    table = BoxTable(
        image=np.array([row[0] for row in rows], int),
        labels=np.array([labels[row[1]] for row in rows], int),
        boxes=np.array([row[2] for row in rows], float).reshape(-1, 4),
        difficult=np.array([row[3] for row in rows], bool),
        crowd=np.zeros(len(rows), bool),
        area=np.zeros(len(rows)),
    )
    if corrections := attach_boxes(samples, _sizes(root, annotations, warnings), table, files):
        warnings.append(corrections)
    splits = _splits(listing, annotations, samples, warnings)
    catalog = Catalog(root, "voc", classes, samples, splits, warnings, has_images=annotations[0].image is not None)
    own_lists = _split_lists(listing)
    if not any("imagesets/" in file.lower() for file in own_lists):
        add_listed_splits(listing, catalog, list(own_lists))
    return catalog


def _read_xml(path: Path) -> etree._Element:
    """The top element. Tags are in lower case, without namespaces."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        top = etree.fromstring(_INVALID_START.sub(b"", read_bytes(path, MAX_XML_BYTES)).rstrip(b"\x1a"), parser)
    except etree.XMLSyntaxError as error:
        not_utf8 = f"line {error.lineno} is not utf-8 text, nor in a declared encoding. Save it as UTF-8"
        causes = {
            "Invalid bytes": not_utf8,
            "Input is not proper UTF-8": not_utf8,  # lxml 5
            "Unsupported encoding": "it declares an unknown encoding. Save it as UTF-8",
            "Excessive depth": _TOO_DEEP,
        }
        cause = next((causes[start] for start in causes if error.msg.startswith(start)), None)
        raise DataError(f"{path} is not readable XML: {cause or f'{error.msg}. Mend or remove it'}.") from error
    doctype = top.getroottree().docinfo.internalDTD
    if doctype is not None and (doctype.entities() or any(True for _ in top.iter(etree.Entity))):
        raise DataError(f"{path} defines XML entities, which prunekit never expands. Remove its DOCTYPE.")
    if _is_too_deep(top):
        raise DataError(f"{path} is not readable XML: {_TOO_DEEP}.")
    for element in top.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return top


def _parse(root: Path, file: str) -> _Annotation | None:
    path = root / file
    top = _read_xml(path)
    if top.tag != "annotation":
        return None
    # Direct children only: a <part> has a name and a box of its own.
    found = [*top.findall("object"), *top.findall("objects/object")]
    objects = [
        _object(element, f"{path}, object {position}") for position, element in enumerate(found, 1) if len(element)
    ]
    size = stated_size(top.findtext("size/width"), top.findtext("size/height"))
    return _Annotation(file, (top.findtext("filename") or "").strip(), size, objects)


def _object(element: etree._Element, where: str) -> tuple[str, list[float], bool]:
    name = element.findtext("name") or ""
    if not normalize_name(name):
        raise DataError(f"{where} has no <name>. Give it its class, or remove it.")
    boxes = element.findall("bndbox")
    if len(boxes) != 1:
        raise DataError(
            f"{where} ({normalize_name(name)}) has {len(boxes)} <bndbox> elements. Give it one, or remove it."
        )
    corners = []
    for corner in _CORNERS:
        try:
            corners.append(parse_number(boxes[0].findtext(corner)))
        except ValueError as error:
            raise DataError(f"{where}, <{corner}>: {error}. Write it like 1234.5.") from error
    return name, corners, parse_flag(element.findtext("difficult"))


def _pair_with_images(listing: Listing, annotations: list[_Annotation], warnings: list[str]) -> list[_Annotation]:
    owners: dict[str, str] = {}
    for annotation in annotations:
        # The XML file's own name comes first: <filename> goes stale when files are renamed.
        own, stated = PurePosixPath(annotation.file), annotation.image_name
        name = stated.replace("\\", "/").rpartition("/")[2] if image_stem(stated) == own.stem else own.stem
        split = split_of_folders(own.parts[:-1])
        beside = str(own.parent / name)
        likely = (beside, beside.replace("Annotations/", "JPEGImages/"))
        annotation.image = listing.find_image(name, annotation.file, split, likely)
        if annotation.image is None and stated:
            annotation.image = listing.find_image(stated, annotation.file, split)
        if annotation.image and owners.setdefault(annotation.image, annotation.file) != annotation.file:
            raise DataError(
                f"{listing.root}: {owners[annotation.image]} and {annotation.file} both describe {annotation.image}. "
                "Remove one of them."
            )
    if not owners:
        warnings.append(f"None of the annotated images is under {listing.root}. Name the folder that holds both.")
        return annotations
    if lost := [annotation.file for annotation in annotations if not annotation.image]:
        warnings.append(f"Left out {counted(len(lost), 'annotation')} whose image is missing: {first_few(lost)}.")
    if bare := [image for image in listing.images if image not in owners]:
        warnings.append(
            f"Left out {counted(len(bare), 'image')} with no XML file: {first_few(bare)}. "
            "To train on one as background, give it an annotation without objects."
        )
    return [annotation for annotation in annotations if annotation.image]


def _sizes(root: Path, annotations: list[_Annotation], warnings: list[str]) -> np.ndarray:
    sizes = [image_size(root / a.image, a.size) if a.image else a.size or (np.inf, np.inf) for a in annotations]
    for annotation, size in zip(annotations, sizes, strict=True):
        reach = np.array([box[2:] for _, box, _ in annotation.objects]).reshape(-1, 2).max(0, initial=0)
        if annotation.size and (reach <= annotation.size).all() and (reach > np.multiply(size, 1.05)).any():
            raise DataError(
                f"{root / annotation.file} has boxes for an image of {annotation.size[0]}x{annotation.size[1]}, but "
                f"{annotation.image} is {size[0]}x{size[1]}. Scale the boxes, or restore the image that was labelled."
            )
    if wrong := [a.file for a, size in zip(annotations, sizes, strict=True) if a.size and a.size != size]:
        warnings.append(
            f"<size> is not the image's size in {counted(len(wrong), 'file')}: {first_few(wrong)}. The boxes are "
            "taken as pixels of the image as it is; if it was resized after labelling, scale them."
        )
    return np.array(sizes, float)


def _splits(
    listing: Listing, annotations: list[_Annotation], samples: list[Sample], warnings: list[str]
) -> dict[str, list[Sample]]:
    by_name: dict[str, dict[str, Sample]] = {}
    for annotation, sample in zip(annotations, samples, strict=True):
        for name in (PurePosixPath(annotation.file).stem, image_stem(annotation.image or "")):
            by_name.setdefault(name_key(name), {})[annotation.file] = sample

    splits: dict[str, list[Sample]] = {}
    for file, scope, split, lines in _listed_names(listing):
        members: list[Sample] = []
        unknown = []
        for line in lines:
            stem = _stem(line)
            if name_key(stem) not in by_name:
                stem = _stem(re.sub(r"\s+-?\d+$", "", line))  # ImageNet numbers its lines
            matches = {xml: s for xml, s in by_name.get(name_key(stem), {}).items() if xml.startswith(scope)}
            if len(matches) > 1:
                tail = "/" + "/".join([*line.replace("\\", "/").split("/")[-2:-1], stem]) + "."
                narrowed = {xml: s for xml, s in matches.items() if tail in f"/{xml}"}
                if len(narrowed) != 1:
                    raise DataError(
                        f"{listing.root / file}: {line!r} could be any of {first_few(matches)}. Rename them."
                    )
                matches = narrowed
            members += matches.values()
            if not matches:
                unknown.append(line)
        if not lines:
            warnings.append(f"{file} is empty.")
        if unknown:
            warnings.append(
                f"{file} lists {counted(len(unknown), 'name')} with no annotated image: {first_few(unknown)}."
            )
        # Two lists may name one split: val.txt and valid.txt.
        splits[scope + split] = list(dict.fromkeys([*splits.get(scope + split, []), *members]))
    if not splits:
        for annotation, sample in zip(annotations, samples, strict=True):
            if named := split_of_folders([*annotation.file.split("/")[:-1], *(annotation.image or "").split("/")[:-1]]):
                splits.setdefault(named, []).append(sample)
    return splits


def _stem(line: str) -> str:
    return image_stem(re.sub(r"(?i)\.xml$", "", line))


def _listed_names(listing: Listing) -> list[tuple[str, str, str, list[str]]]:
    """Each list to follow: its file, the folder that it speaks for, its split, and the names in it.

    One class's list, such as cat_train.txt, has a split's images, each with 1, 0 or -1 for whether it shows that
    class. These stand in for a split that has no list of its own.
    """
    whole, by_class = [], []
    for file, (scope, name) in _split_lists(listing).items():
        lines = [line for _, written in read_lines(listing.root / file) if (line := written.strip(" \t\"'"))]
        flagged = [found[1].strip("\"'") for line in lines if (found := _FLAGGED.fullmatch(line))]
        # The last word comes first: train_val.txt is about trains.
        *classes, last = re.split(r"[-_. ]", name)
        if not classes or len(flagged) < len(lines):
            whole.append((file, scope, name, lines))
        elif flagged and (split := split_of_folders([last]) or split_of_file(name)):
            by_class.append((file, scope, split, flagged))
    stated = {(scope, split) for _, scope, split, _ in whole}
    return whole + [
        (file, scope, split, names) for file, scope, split, names in by_class if (scope, split) not in stated
    ]


def _split_lists(listing: Listing) -> dict[str, tuple[str, str]]:
    """Each list of a split, with the folder that it speaks for (`VOC2007/`) and the split's name."""
    lists, loose = {}, {}
    for file in listing.ending(".txt"):
        if found := re.fullmatch(r"(?i)(.*/|)ImageSets/(?:Main/)?([^/]+)\.txt", file):
            name = found[2]
            lists[file] = (found[1], (name.isalpha() and split_of_folders([name])) or name)
        elif "/" not in file and (split := split_of_folders([file[:-4]])):
            loose[file] = ("", split)
    return lists or loose
