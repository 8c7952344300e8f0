"""Pascal VOC: one XML file an image, and optional lists of splits."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from prunekit.data.boxes import BoxTable, attach_boxes
from prunekit.data.images import image_size
from prunekit.data.listing import Listing, image_stem
from prunekit.data.names import folded, merge_classes, split_of_folders, tidy
from prunekit.data.records import Catalog, Sample, counted, some
from prunekit.data.text import flag, number, read_text, stated_size
from prunekit.errors import DataError

MAX_XML_BYTES = 16 << 20
MAX_XML_DEPTH = 64
MAX_LIST_BYTES = 512 << 20

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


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
        warnings.append(f"Skipped {counted(len(others), 'XML file')} with no <annotation> at the top: {some(others)}.")
    annotations = _pair_with_images(listing, annotations, warnings)

    uses = Counter(name for annotation in annotations for name, _, _ in annotation.objects)
    classes, labels = merge_classes({name: uses[name] for name in sorted(uses, key=folded)}, warnings)
    stems = Counter(PurePosixPath(annotation.file).stem for annotation in annotations)
    samples = []
    for annotation in annotations:
        stem = PurePosixPath(annotation.file).stem
        name = stem if stems[stem] == 1 else annotation.file[:-4]
        samples.append(Sample(root / (annotation.image or stem), name, np.zeros(0, int), size=annotation.size))

    rows = [(index, *found) for index, annotation in enumerate(annotations) for found in annotation.objects]
    table = BoxTable(
        image=np.array([row[0] for row in rows], int),
        labels=np.array([labels[row[1]] for row in rows], int),
        boxes=np.array([row[2] for row in rows], float).reshape(-1, 4),
        difficult=np.array([row[3] for row in rows], bool),
        crowd=np.zeros(len(rows), bool),
        area=np.zeros(len(rows)),
    )
    files = [annotation.file for annotation in annotations]
    if mended := attach_boxes(samples, _sizes(root, annotations, warnings), table, files):
        warnings.append(mended)
    splits = _splits(listing, annotations, samples, warnings)
    return Catalog(root, "voc", classes, samples, splits, warnings, has_images=annotations[0].image is not None)


class _PlainTree(TreeBuilder):
    """Lower-case tags without namespaces, to a limited depth."""

    depth = 0

    def start(self, tag: str, attributes: dict[Any, Any], /) -> Element:
        self.depth += 1
        if self.depth > MAX_XML_DEPTH:
            raise ParseError(f"its elements are over the limit of {MAX_XML_DEPTH} deep")
        return super().start(tag.rpartition("}")[2].lower(), attributes)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def _parse(root: Path, file: str) -> _Annotation | None:
    path = root / file
    parser = DefusedXMLParser(target=_PlainTree())
    try:
        parser.feed(read_text(path, MAX_XML_BYTES).strip(" \t\r\n\0\x1a\ufeff"))
        top = parser.close()
    except DefusedXmlException as error:
        raise DataError(f"{path} defines XML entities, which prunekit never expands. Remove its DOCTYPE.") from error
    except ParseError as error:
        raise DataError(f"{path} is not readable XML: {error}. Mend or remove it.") from error
    if top.tag != "annotation":
        return None
    # Direct children only: a <part> has a name and a box of its own.
    found = [*top.findall("object"), *top.findall("objects/object")]
    objects = [_object(element, f"{path}, object {place}") for place, element in enumerate(found, 1) if len(element)]
    size = stated_size(top.findtext("size/width"), top.findtext("size/height"))
    return _Annotation(file, (top.findtext("filename") or "").strip(), size, objects)


def _object(element: Element, where: str) -> tuple[str, list[float], bool]:
    name = element.findtext("name") or ""
    if not tidy(name):
        raise DataError(f"{where} has no <name>. Give it its class, or remove it.")
    boxes = element.findall("bndbox")
    if len(boxes) != 1:
        raise DataError(f"{where} ({tidy(name)}) has {len(boxes)} <bndbox> elements. Give it one, or remove it.")
    corners = []
    for corner in _CORNERS:
        try:
            corners.append(number(boxes[0].findtext(corner)))
        except ValueError as error:
            raise DataError(f"{where}, <{corner}>: {error}. Write it like 1234.5.") from error
    return name, corners, flag(element.findtext("difficult"))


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
        warnings.append(f"Left out {counted(len(lost), 'annotation')} whose image is missing: {some(lost)}.")
    if bare := [image for image in listing.images if image not in owners]:
        warnings.append(
            f"Left out {counted(len(bare), 'image')} with no XML file: {some(bare)}. "
            "To train on one as background, give it an annotation without objects."
        )
    return [annotation for annotation in annotations if annotation.image]


def _sizes(root: Path, annotations: list[_Annotation], warnings: list[str]) -> np.ndarray:
    sizes = [image_size(root / a.image, a.size) if a.image else a.size or (np.inf, np.inf) for a in annotations]
    if wrong := [a.file for a, size in zip(annotations, sizes, strict=True) if a.size and a.size != size]:
        warnings.append(
            f"<size> is not the image's size in {counted(len(wrong), 'file')}: {some(wrong)}. The boxes are taken as "
            "pixels of the image as it is; if it was resized after labelling, scale them."
        )
    return np.array(sizes, float)


def _splits(
    listing: Listing, annotations: list[_Annotation], samples: list[Sample], warnings: list[str]
) -> dict[str, list[Sample]]:
    by_name: dict[str, dict[str, Sample]] = {}
    for annotation, sample in zip(annotations, samples, strict=True):
        for name in (PurePosixPath(annotation.file).stem, image_stem(annotation.image or "")):
            by_name.setdefault(folded(name), {})[annotation.file] = sample

    splits: dict[str, list[Sample]] = {}
    for file, (scope, split) in _split_lists(listing).items():
        lines = [line.strip(" \t\"'\x1a") for line in read_text(listing.root / file, MAX_LIST_BYTES).splitlines()]
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
        if "_" in split and all(re.fullmatch(r".+\s(-1|0|1)", line) for line in lines):
            continue  # One class's list, such as aeroplane_train.txt.
        members: list[Sample] = []
        unknown = []
        for line in lines:
            stem = image_stem(re.sub(r"(?i)\.xml$", "", line))
            matches = {xml: s for xml, s in by_name.get(folded(stem), {}).items() if xml.startswith(scope)}
            if len(matches) > 1:
                tail = "/" + "/".join([*line.replace("\\", "/").split("/")[-2:-1], stem]) + "."
                narrowed = {xml: s for xml, s in matches.items() if tail in f"/{xml}"}
                if len(narrowed) != 1:
                    raise DataError(f"{listing.root / file}: {line!r} could be any of {some(matches)}. Rename them.")
                matches = narrowed
            members += matches.values()
            unknown += [line] * (not matches)
        if not lines:
            warnings.append(f"{file} is empty.")
        if unknown:
            warnings.append(f"{file} lists {counted(len(unknown), 'name')} with no annotated image: {some(unknown)}.")
        # Two lists may name one split: val.txt and valid.txt.
        splits[scope + split] = list(dict.fromkeys([*splits.get(scope + split, []), *members]))
    if not splits:
        for annotation, sample in zip(annotations, samples, strict=True):
            if named := split_of_folders([*annotation.file.split("/")[:-1], *(annotation.image or "").split("/")[:-1]]):
                splits.setdefault(named, []).append(sample)
    return splits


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
