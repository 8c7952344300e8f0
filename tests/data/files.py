"""Small annotation files, written by hand."""

import json
from pathlib import Path

from PIL import Image


def image(path, size=(40, 30), **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, **options)
    return path


def voc_object(name="cat", box=(4, 5, 20, 25), extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"


def voc_xml(*objects, filename="a.jpg", size=(40, 30)):
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{head}\n{''.join(objects)}\n</annotation>\n"


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def voc(root="set", **annotations):
    """A VOC folder with one 40x30 image for each annotation."""
    for stem, content in annotations.items():
        write(f"{root}/Annotations/{stem}.xml", content)
        image(f"{root}/JPEGImages/{stem}.jpg")
    return Path(root)


def coco_content(category_ids=(1, 2, 3), names=("a.jpg", "b.jpg")):
    return {
        "images": [{"id": 10 + i, "file_name": name, "width": 40, "height": 30} for i, name in enumerate(names)],
        "categories": [{"id": i, "name": name} for i, name in zip(category_ids, ("dog", "cat", "owl"), strict=True)],
        "annotations": [
            {"id": 0, "image_id": 10 + place % len(names), "category_id": category, "bbox": [2 + 9 * place, 5, 8, 20]}
            for place, category in enumerate(category_ids)
        ],
    }


def coco(content, path="set/labels.json", images=None):
    for entry in content["images"]:
        image(Path(images or Path(path).parent) / entry["file_name"])
    return write(path, json.dumps(content))


def objects(catalog):
    """Each image's name, with its (class, box) pairs."""
    return {
        sample.path.name: [
            (catalog.classes[label], box) for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
        ]
        for sample in catalog.samples
    }
