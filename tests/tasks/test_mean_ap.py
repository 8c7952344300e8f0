import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from prunekit.data import COCODataModule, read, write_shapes
from prunekit.errors import ConfigError
from prunekit.tasks import mean_average_precision
from tests.data.files import objects

A, B, C, NOWHERE = ([x, 0.0, x + 10, 10] for x in (0, 20, 40, 60))


def boxes(*rows, **more):
    columns = {name: torch.tensor(values) for name, values in more.items()}
    labels = torch.ones(len(rows), dtype=torch.long)
    return {"boxes": torch.tensor(rows).reshape(-1, 4), "labels": labels, "scores": 1 / labels.cumsum(0), **columns}


def test_unknown_protocol_is_not_taken_for_coco():
    with pytest.raises(ConfigError, match="'voc07'"):
        mean_average_precision([boxes(A)], [boxes(A)], protocol="voc")


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
@pytest.mark.parametrize("found", [[A], [A, B], [B, A]], ids=["missed", "found", "found first"])
def test_difficult_object_counts_neither_way(found, protocol):
    assert (
        mean_average_precision([boxes(*found)], [boxes(A, B, difficult=[False, True])], protocol=protocol)["map"] == 1
    )


def test_stray_detection_inside_a_difficult_object_is_still_wrong():
    assert mean_average_precision([boxes([21.0, 1, 23, 3], A)], [boxes(A, B, difficult=[False, True])])["map"] == 0.5


def test_voc07_is_the_mean_of_eleven_points():
    # Precision is 1 up to a recall of 1/3 (four points), then 2/3 up to 2/3 (three points), then 0.
    figures = mean_average_precision([boxes(A, NOWHERE, B)], [boxes(A, B, C)], protocol="voc07")
    assert figures["map"] == pytest.approx((4 + 3 * 2 / 3) / 11)


@pytest.mark.parametrize(("cap", "points"), [(1, 34), (2, 67), (300, 101)])
def test_cap_other_than_100_gives_a_real_map(cap, points):
    assert mean_average_precision([boxes(A, B, C)], [boxes(A, B, C)], max_detections=cap)["map"] == pytest.approx(
        points / 101
    )


def test_images_without_detections_or_objects_count():
    assert mean_average_precision([boxes()], [boxes(A)])["map"] == 0
    figures = mean_average_precision([boxes(), boxes(A), boxes(B, scores=[2.0])], [boxes(A), boxes(A), boxes()])
    assert figures["map"] == pytest.approx(0.5 * 51 / 101)


def as_coco(root):
    """The VOC folder as one COCO file, converted without prunekit."""
    ids, images, annotations = {}, [], []
    for number, file in enumerate(sorted(Path(root, "Annotations").glob("*.xml"))):
        top = ElementTree.parse(file).getroot()
        size = {side: int(top.findtext(f"size/{side}")) for side in ("width", "height")}
        images.append({"id": number, "file_name": f"{file.stem}.jpg", **size})
        for element in top.findall("object"):
            x, y, right, bottom = (int(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
            category = ids.setdefault(element.findtext("name"), 7 * len(ids))
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": category, "iscrowd": 0}
            if area := (right - x) * (bottom - y):
                annotations.append({**entry, "bbox": [x, y, right - x, bottom - y], "area": area})
    categories = [{"id": category, "name": name} for name, category in ids.items()]
    Path("coco").mkdir()
    Path("coco/images").symlink_to(Path(root, "JPEGImages").absolute())
    Path("coco/test.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return "coco/test.json"


@pytest.mark.parametrize("source", ["shapes", "bccd"])
def test_coco_copy_has_the_same_boxes_and_pycocotools_map(source, request):
    root = request.getfixturevalue("bccd") if source == "bccd" else write_shapes("shapes", train=20, val=0, test=0)
    data = COCODataModule(as_coco(root))
    assert objects(data.catalog) == objects(read(root))

    dataset, targets, detections, results = data.dataset("test"), [], [], []
    samples = dataset.samples[:60]
    for index, sample in enumerate(samples):
        targets.append(target := dataset[index][1])
        corners, labels = target["boxes"].repeat(2, 1), target["labels"].repeat(2)
        corners = (corners + torch.randn_like(corners) * 0.06 * (corners[:, 2:3] - corners[:, :1])).round()
        labels = torch.where(torch.rand(len(labels)) < 0.1, 1, labels)
        detections.append({"boxes": corners, "labels": labels, "scores": (scores := torch.rand(len(labels)))})
        for (x, y, right, bottom), label, score in zip(corners.tolist(), labels.tolist(), scores.tolist(), strict=True):
            row = {"image_id": sample.id, "category_id": 7 * (label - 1), "score": score}
            results.append({**row, "bbox": [x, y, right - x, bottom - y]})
    truth = COCO("coco/test.json")
    direct = COCOeval(truth, truth.loadRes(results), "bbox")
    direct.params.imgIds = [sample.id for sample in samples]
    direct.evaluate()
    direct.accumulate()
    direct.summarize()
    assert 0.1 < direct.stats[0] < 0.9
    assert list(mean_average_precision(detections, targets).values()) == pytest.approx(direct.stats[:3], abs=1e-6)
