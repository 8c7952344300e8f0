import json
from itertools import groupby

import numpy as np
import pytest
from pycocotools import mask

from prunekit.data import COCODataModule, read
from prunekit.errors import DataError, PrunekitWarning
from prunekit.tasks import mean_average_precision
from tests.data.files import coco, coco_content, image, objects, write

CLEAN = {"a.jpg": [("dog", [2, 5, 10, 25]), ("owl", [20, 5, 28, 25])], "b.jpg": [("cat", [11, 5, 19, 25])]}


@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 13, 90)])
def test_bare_file_with_any_category_ids_scores_perfect_predictions_as_1(ids):
    data = COCODataModule(coco(coco_content(ids), "set/test.json"))
    assert objects(data.catalog) == CLEAN
    targets = [target for _, target in data.dataset("test")]
    assert [target["labels"].tolist() for target in targets] == [[1, 3], [2]]
    found = [{**target, "scores": target["area"] * 0 + 0.9} for target in targets]
    assert mean_average_precision(found, targets) == {"map": 1.0, "ap50": 1.0, "ap75": 1.0}


def test_text_for_numbers_windows_paths_and_no_sizes_read_as_the_clean_file():
    content = coco_content()
    path = coco(content)
    for entry in content["images"]:
        entry.update(file_name=f"D:\\photos\\{entry['file_name']}", width=None, height=0)
    for entry in content["annotations"]:
        entry.update(image_id=str(entry["image_id"]), category_id=float(entry["category_id"]), area=None, iscrowd="0")
        entry["bbox"] = [f"{value},0" for value in entry["bbox"]]
    write(path, json.dumps(content).encode("utf-16"))
    catalog = read("set")
    assert (objects(catalog), catalog.warnings) == (CLEAN, [])
    assert catalog.samples[0].area.tolist() == [160, 160]


def test_official_layout_takes_the_instances_files():
    for split in ("train2017", "val2017"):
        coco(coco_content(), f"set/annotations/instances_{split}.json", images=f"set/{split}")
    write("set/annotations/captions_val2017.json", json.dumps({"images": [], "annotations": [{"caption": "x"}]}))
    splits = {name: [s.path.as_posix() for s in samples] for name, samples in read("set").splits.items()}
    assert splits == {name: [f"set/{name}2017/a.jpg", f"set/{name}2017/b.jpg"] for name in ("train", "val")}
    assert [s.path.parent.name for s in read("set/annotations/instances_val2017.json").samples] == ["val2017"] * 2


def test_files_that_number_their_classes_differently_agree_by_name():
    coco(coco_content((1, 2, 3)), "set/train/_annotations.coco.json")
    coco(coco_content((9, 8, 7)), "set/valid/_annotations.coco.json")
    catalog = read("set")
    assert catalog.class_counts() == {"dog": 2, "cat": 2, "owl": 2}
    assert catalog.splits["val"][0].category_ids == {0: 9, 1: 8, 2: 7}


def test_image_in_two_files_counts_once():
    coco(coco_content(), "set/train.json")
    coco(coco_content(), "set/trainval.json")
    assert objects(catalog := read("set")) == CLEAN
    assert (len(catalog.samples), sum(catalog.class_counts().values())) == (2, 3)


def test_crowd_is_not_trained_on():
    content = coco_content(names=("a.jpg",))
    content["annotations"][0]["iscrowd"] = 1
    assert COCODataModule(coco(content), augment=[]).dataset("train")[0][1]["labels"].tolist() == [2, 3]


def test_missing_images_are_summarised_but_not_trained_on():
    write("set/labels.json", json.dumps(coco_content()))
    assert len(read("set").samples) == 2
    with pytest.raises(DataError, match="none of their images"):
        COCODataModule("set").train_dataloader()
    image("set/a.jpg")
    assert read("set").warnings == ["Left out 1 image whose file is missing: b.jpg."]


def test_image_of_another_size_than_stated_is_refused():
    path = coco(coco_content(), "set/test.json")
    image("set/a.jpg", (20, 15))
    with pytest.raises(DataError, match="is 20x15, but its annotation says 40x30"):
        COCODataModule(path).dataset("test")[0]


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"image_id": 99}, r"annotations\[1\], 'image_id': none of the images has the id 99"),
        ("annotations", {"category_id": None}, "'category_id': it is missing"),
        ("annotations", {"bbox": [1, 2, 3]}, r"is not \[x, y, width, height\]"),
        ("annotations", {"bbox": [1, 2, None, 4]}, "'bbox': it is missing"),
        ("annotations", {"bbox": [], "segmentation": [[1, 2, 3]]}, "not a list of points"),
        ("annotations", {"bbox": [], "segmentation": {"size": [0, 4], "counts": [1]}}, "not a run-length mask"),
        ("images", {"id": 10}, "share the id 10"),
        ("images", {"file_name": "a.jpg"}, "are both a.jpg"),
        ("categories", {"name": ""}, "is not a name"),
    ],
)
def test_ambiguous_entry_is_named(section, change, cause):
    content = coco_content()
    content[section][1].update(change)
    with pytest.raises(DataError, match=rf"labels\.json.*{cause}"):
        read(coco(content))


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"images": [', "not valid JSON"), ("[" * 100_000, "too deeply"), ("[]", "not a COCO file")],
    ids=len,
)
def test_other_json_is_refused(text, cause):
    with pytest.raises(DataError, match=cause):
        read(write("set/labels.json", text))


def with_placeholder(name="pets", parent="pets"):
    content = coco_content()
    for category in content["categories"]:
        category["supercategory"] = parent
    content["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})
    return content


@pytest.mark.parametrize(("name", "parent"), [("pets", "pets"), ("cat", "cat"), ("_background_", None)])
@pytest.mark.filterwarnings("ignore:Not a class")
def test_placeholder_that_no_object_uses_is_not_a_class(name, parent):
    data = COCODataModule(coco(with_placeholder(name, parent), "set/test.json"))
    assert (data.classes, objects(data.catalog)) == (["dog", "cat", "owl"], CLEAN)
    assert data.dataset("test")[0][1]["labels"].tolist() == [1, 3]
    assert data.catalog.samples[0].category_ids == {0: 1, 1: 2, 2: 3}


def test_parent_in_use_in_any_split_and_an_unused_leaf_are_classes():
    content = with_placeholder()
    content["categories"].append({"id": 4, "name": "person", "supercategory": "person"})
    coco(content, "set/train/_annotations.coco.json")
    content["annotations"][0]["category_id"] = 0
    coco(content, "set/valid/_annotations.coco.json")
    assert read("set").class_counts() == {"pets": 1, "dog": 1, "cat": 2, "owl": 2, "person": 0}


@pytest.mark.parametrize(
    "follow", [lambda data: data.use_classes(["pets", "dog", "cat", "owl"]), lambda data: data.match_class_count(4)]
)
def test_model_trained_with_the_placeholder_keeps_its_labels(follow):
    data = COCODataModule(coco(with_placeholder(), "set/test.json"))
    with pytest.warns(PrunekitWarning, match="Not a class: pets"):
        assert data.num_classes == 3
    follow(data)
    assert (data.num_classes, data.dataset("test")[0][1]["labels"].tolist()) == (4, [2, 4])


@pytest.mark.parametrize(
    ("stated", "on_disk"),
    [
        ("/data/upload/3/caf%C3%A9%20photo.jpg", "café photo.jpg"),
        ("/data/upload/3/0a1b2c3d-x.jpg", "x.jpg"),
        ("/data/local-files/?d=shots/x.jpg", "x.jpg"),
        ("/data/local-files/?d=x.jpg", "x.jpg"),
        ("/data/local-files/?d=day1%2Fmy+x.jpg", "day1/my x.jpg"),
        ("https://example.org/day1/my%20x.jpg?signature=a/b&size=1", "day1/my x.jpg"),
        ("file:///C:/photos/c++.jpg#top", "c++.jpg"),
        ("old/100%25.jpg", "100%25.jpg"),
        ("old/why?.jpg", "why?.jpg"),
    ],
)
def test_file_name_as_a_url_finds_the_image(stated, on_disk):
    content = coco_content(names=(on_disk,))
    path = coco(content, "set/test.json")
    image("set/day2/my x.jpg")
    content["images"][0]["file_name"] = stated
    data = COCODataModule(write(path, json.dumps(content)))
    assert [sample.path for sample in data.dataset("test").samples] == [path.absolute().parent / on_disk]
    assert read("set").warnings == []


def run_lengths(compressed):
    pixels = np.zeros((30, 40), np.uint8, order="F")
    pixels[5:25, 2:10] = 1
    if compressed:
        return {"size": [30, 40], "counts": mask.encode(pixels)["counts"].decode()}
    return {"size": [30, 40], "counts": [len(list(run)) for _, run in groupby(pixels.ravel("F"))]}


@pytest.mark.parametrize("bbox", [[], None, [0, 0, 0, 0]])
@pytest.mark.parametrize(
    "outline",
    [
        [[2, 5, 10, 9, 6, 25]],
        [[2, 5, 3, 6, 2, 7], [10, 25, 9, 24, 8, 25]],
        [2, 5, 10, 9, 6, 25],
        [[[2, 5], [10, 9], [6, 25]]],
        run_lengths(compressed=False),
        run_lengths(compressed=True),
    ],
)
def test_annotation_without_a_box_takes_the_one_around_its_outline(bbox, outline):
    content = coco_content()
    content["annotations"][0].update(bbox=bbox, segmentation=outline)
    assert objects(read(coco(content))) == CLEAN
