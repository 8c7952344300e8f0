import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prunekit.cli import main
from prunekit.data import DetectionDataModule, YOLODataModule, read, write_shapes
from prunekit.errors import DataError, PrunekitWarning
from tests.data.files import image, objects, write

ROWS = "0 0.25 0.5 0.25 0.5\n1 0.75 0.25 0.5 0.5\n"
PAIR = [("cat", [5, 7.5, 15, 22.5]), ("dog", [20, 0, 40, 15])]
CLEAN = {"a.jpg": PAIR, "empty.jpg": [], "missing.jpg": [], "b.jpg": PAIR}
SPLITS = {"train": ["a.jpg", "empty.jpg", "missing.jpg"], "val": ["b.jpg"]}
FOLDERS = "train: images/train\nval: images/val\n"
NAMES = "names: [cat, dog]\n"


def yolo(config=FOLDERS + NAMES, rows=ROWS, images="images/{}", labels="labels/{}", val="val", root="set"):
    for split, stem, content in (("train", "a", rows), ("train", "empty", ""), (val, "b", ROWS)):
        image(f"{root}/{images.format(split)}/{stem}.jpg")
        write(f"{root}/{labels.format(split)}/{stem}.txt", content)
    image(f"{root}/{images.format('train')}/missing.jpg")
    if config:
        write(f"{root}/data.yaml", config)
    return Path(root)


def splits(catalog):
    return {name: [sample.path.name for sample in samples] for name, samples in catalog.splits.items()}


def assert_clean(path):
    catalog = read(path)
    assert (catalog.layout, catalog.classes, catalog.warnings) == ("yolo", ["cat", "dog"], [])
    assert (objects(catalog), splits(catalog)) == (CLEAN, SPLITS)


@pytest.mark.parametrize("module", [YOLODataModule, DetectionDataModule])
def test_images_with_an_empty_or_no_label_file_are_background(module):
    dataset = module(yolo(), augment=[]).dataset("train")
    assert [target["labels"].tolist() for _, target in dataset] == [[1, 2], [], []]
    assert [tuple(target["boxes"].shape) for _, target in dataset] == [(2, 4), (0, 4), (0, 4)]
    assert dataset[0][1]["boxes"].tolist() == [box for _, box in PAIR]


def test_command_counts_a_yolo_set(capsys):
    assert main(["data", str(yolo() / "data.yaml"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["images"], summary["background_images"], summary["boxes"]) == (4, 2, {"cat": 2, "dog": 2})
    assert main(["data", "set"]) == 0
    assert "prunekit.data.YOLODataModule" in capsys.readouterr().out


def test_voc_set_written_as_yolo_has_the_same_boxes():
    voc = read(write_shapes("voc", train=3, val=2, test=1))
    for split, samples in voc.splits.items():
        for sample in samples:
            write(f"set/{split}/images/{sample.path.name}", sample.path.read_bytes())
            corners = sample.boxes / 96
            rows = [sample.labels, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
            np.savetxt(write(f"set/{split}/labels/{sample.id}.txt", ""), np.column_stack(rows))
    write("set/classes.txt", "\n".join(voc.classes))
    catalog = read("set")
    assert (splits(catalog), catalog.classes, catalog.warnings) == (splits(voc), voc.classes, [])
    for found, expected in zip(catalog.samples, voc.samples, strict=True):
        assert (found.id, found.labels.tolist()) == (expected.id, expected.labels.tolist())
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-9)


CONFIGS = {
    "dict": FOLDERS + "names:\n  1: dog\n  0: cat\n",
    "text keys": FOLDERS + "nc: '2'\nnames: {'0': cat, '1': dog}\n",
    "list of pairs": FOLDERS + "names:\n- 0: cat\n- 1: dog\n",
    "empty keys": f"path:\n{FOLDERS}test:  # optional\nnc: 2\n{NAMES}download: |\n  exit(1)\n",
    "null": f"path: .\n{FOLDERS}test: null\n{NAMES}",
    "path from outside": f"path: set\n{FOLDERS}{NAMES}",
    "path that is gone": f"path: ../datasets/pets\n{FOLDERS}{NAMES}",
    "another machine": "train: /content/drive/pets/images/train/\nval: D:\\pets\\images\\val\n" + NAMES,
    "backslashes and case": "Train: .\\Images\\Train\nvalidation: images/val\n" + NAMES,
    "lists": "train: [images/train]\nval:\n  - images/val\n" + NAMES,
    "names alone": NAMES,
    "bom and crlf": "\ufeff" + (FOLDERS + NAMES).replace("\n", "\r\n"),
    "utf-16": (FOLDERS + NAMES).encode("utf-16"),
}


@pytest.mark.parametrize("form", CONFIGS)
def test_data_yaml_in_its_usual_forms(form):
    assert_clean(yolo(CONFIGS[form]))
    assert_clean("set/data.yaml")


def test_roboflow_export():
    config = f"train: ../train/images\nval: ../valid/images\n{NAMES}roboflow:\n  version: 1\n"
    assert_clean(yolo(config, images="{}/images", labels="{}/labels", val="valid"))
    write("set/data.yaml", config + "test: ../test/images\n")
    assert "test is '../test/images', which is not under" in read("set").warnings[0]
    image("train/images/other.jpg")
    assert splits(read("set")) == SPLITS


@pytest.mark.parametrize("path", ["../set", "{}/set"])
def test_data_yaml_outside_the_set(path, tmp_path):
    yolo(None)
    assert_clean(write("configs/pets.yaml", f"path: {path.format(tmp_path)}\n{FOLDERS}{NAMES}"))


def test_splits_from_text_lists_win_over_folders():
    root = yolo("train: train.txt\nval: [lists/val.txt]\n" + NAMES)
    write(root / "train.txt", "\ufeff./images/val/b.jpg\r\n\r\nimages\\train\\empty.jpg\r\n")
    write(root / "lists/val.txt", "/home/me/pets/images/train/a.jpg\n../images/train/missing.jpg\ngone.jpg")
    catalog = read(root)
    assert (objects(catalog), splits(catalog)) == (
        CLEAN,
        {"train": ["b.jpg", "empty.jpg"], "val": ["a.jpg", "missing.jpg"]},
    )
    assert catalog.warnings == ["set/lists/val.txt lists 1 image that cannot be found: gone.jpg (line 3)."]


def test_darknet_export():
    root = yolo(None, images="obj_{}_data", labels="obj_{}_data")
    write(root / "obj.names", "cat\r\ndog\r\n\r\n")
    write(root / "obj.data", "classes = 2\ntrain = data/train.txt\nvalid = data/b.txt\nnames = data/obj.names\n")
    write(root / "train.txt", "".join(f"data/obj_train_data/{name}\n" for name in SPLITS["train"]))
    write(root / "b.txt", "data/obj_val_data/b.jpg\n")
    assert_clean(root)


@pytest.mark.parametrize("labels", ["labels/{}", "images/{}", "Labels/{}"])
def test_labelimg_folders_with_classes_txt(labels):
    root = yolo(None, labels=labels)
    write(root / labels.format("train") / "classes.txt", "\ufeffcat\ndog\n")
    write(root / labels.format("val") / "classes.txt", "cat\n")
    write(root / "runs/args.yaml", "a: !!python/name:b\n\tbroken")
    assert_clean(root)
    write(root / labels.format("val") / "classes.txt", "dog\ncat\n")
    with pytest.raises(DataError, match="number the classes differently"):
        read(root)


FORMS = {
    "bom, crlf, blank lines": "\ufeff" + ROWS.replace("\n", " \r\n\r\n"),
    "utf-16": ROWS.encode("utf-16"),
    "cr": ROWS.replace("\n", "\r").strip(),
    "tabs": ROWS.replace(" ", "\t"),
    "commas": ROWS.replace(" ", ","),
    "commas and spaces": ROWS.replace(" ", ", "),
    "decimal commas": ROWS.replace(".", ","),
    "semicolons": ROWS.replace(".", ",").replace(" ", ";"),
    "floats and comments": "# class x y w h\n0.0 2.5e-1 .5 0.25 0.5  # cat\n1.0 0.75 0.25 0.5 0.5\x1a",
    "polygons": "0 0.125 0.25 0.375 0.5 0.2 0.75\n1 0.5 0 1 0 1.0004 0.5 0.5 0.5\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_label_file_as_tools_save_it(form):
    assert_clean(yolo(rows=FORMS[form]))


def test_pose_rows_give_their_boxes():
    assert_clean(yolo(FOLDERS + NAMES + "kpt_shape: [2, 2]\n", ROWS.replace("\n", " 0.1 0.1 0.9 0.9\n")))


def test_names_stay_as_typed_and_keep_their_numbers():
    data = YOLODataModule(yolo(FOLDERS + "names: [a, A, no, 007, null, 猫, x, x]\n"), augment=[])
    with pytest.warns(PrunekitWarning, match="Several classes are called x"):
        assert data.classes == ["a", "A", "no", "007", "null", "猫", "x (6)", "x (7)"]
    assert data.dataset("train")[0][1]["labels"].tolist() == [1, 2]


@pytest.mark.parametrize(("config", "classes"), [(FOLDERS + "nc: 3\n", ["0", "1", "2"]), (None, ["0", "1"])])
def test_classes_without_names_are_numbered(config, classes):
    assert read(yolo(config)).classes == classes


def test_boxes_are_shares_of_the_upright_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    image(yolo() / "images/train/a.jpg", (30, 40), exif=exif)
    assert_clean("set")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 0.5 0.5 0.2", "not 4 values"),
        ("0 0.5 0.5 0.2 0.2 0.93", "score"),
        ("0 0.1 0.1 0.2 0.2 0.3 0.3 0.4", "not 8 values"),
        ("cat 0.5 0.5 0.2 0.2", "'cat' is not a number"),
        ("0 nan 0.5 0.2 0.2", "'nan' is not a number"),
        ("2 0.5 0.5 0.2 0.2", "no class 2"),
        ("-1 0.5 0.5 0.2 0.2", "whole number"),
        ("0.5 0.5 0.2 0.2 1", "whole number"),
        ("0 20 15 10 10", "pixels"),
        ("0 0.5 0.5 -0.02 0.2", "negative size"),
    ],
)
def test_malformed_row_is_named_by_file_and_line(row, cause):
    with pytest.raises(DataError, match=rf"labels/train/a\.txt, line 4: .*{cause}"):
        read(yolo(rows=f"{ROWS}\r\n{row}\n"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (FOLDERS + NAMES + "nc: 3", "nc: 3, but has 2 names"),
        (FOLDERS + "nc: 5000000000", "limit"),
        (FOLDERS + "names: {1: cat, 2: dog}", "class 0 has no name"),
        (FOLDERS + "names:\n  0: cat\n  0: dog", "line 5.*stands twice"),
        (FOLDERS + "names:\n\t0: cat", "line 4.*tabs"),
        (FOLDERS + "names: cat, dog", "neither a list nor a file"),
        (FOLDERS + "names: [[cat], dog]", "holds a list"),
        ((FOLDERS + "names: [café]").encode("cp1252"), "Save it as UTF-8"),
        ("train: images/train\nval: valid/images\n" + NAMES, "val is 'valid/images', which is not under"),
        ("- a", "needs lines such as"),
    ],
)
def test_faulty_data_yaml_is_named(config, cause):
    with pytest.raises(DataError, match=rf"data\.yaml.*{cause}"):
        read(yolo(config))


def test_labels_that_are_not_found_do_not_pass_for_background():
    root = yolo()
    (root / "labels/train/a.txt").rename(root / "labels/train/a (1).txt")
    assert "1 label file whose image is missing or in no split: labels/train/a (1).txt" in read(root).warnings[0]
    (root / "labels/val").rename(root / "labels/held")
    with pytest.raises(DataError, match=r"None of the val images.*labels/held/b\.txt"):
        read(root)
    shutil.rmtree(root / "labels")
    with pytest.raises(DataError, match="none has a label file"):
        read(root)


def test_one_folder_for_training_and_validation_is_divided():
    data = YOLODataModule(yolo("train: images\nval: images\n" + NAMES))
    with pytest.warns(PrunekitWarning, match="validates on its training images"):
        assert [len(data.splits[name]) for name in ("train", "val")] == [3, 1]


def test_image_folders_with_captions_or_a_data_yaml_are_not_yolo():
    for name in ("train/cat/1", "train/dog/2", "val/dog/3"):
        image(f"set/{name}.jpg")
    write("set/data.yaml", "train: train\nval: val\n" + NAMES)
    assert read("set").layout == "folders"
    write("set/train/cat/1.txt", "2 cats on a sofa")
    Path("set/data.yaml").unlink()
    assert read("set").layout == "folders"


def test_plots_of_a_training_run_are_not_background_images():
    write(yolo(None) / "classes.txt", "cat\ndog")
    image("set/runs/detect/train/batch0.jpg")
    catalog = read("set")
    assert objects(catalog) == CLEAN
    assert "Left out 1 image outside" in catalog.warnings[0]


@pytest.mark.parametrize("val", ["../night/images/val", "set2/images", "[images/val, extra/images]"])
def test_a_split_that_is_not_there_is_not_replaced_by_a_folder_of_the_same_name(val):
    with pytest.raises(DataError, match=r"val is '.*(night|set2|extra).*not under"):
        read(yolo(f"train: images/train\nval: {val}\n" + NAMES))


def test_labels_under_a_second_image_folder():
    assert_clean(yolo(images="images/{}/img", labels="labels/{}/img"))


def test_a_url_is_refused():
    with pytest.raises(DataError, match="memory://set is a URL"):
        read("memory://set")


@pytest.mark.parametrize("again", ["0 0.25 0.5 0.25 0.5\n", "0.0\t.250 .5 2.5e-1 0.5 # cat\n"])
def test_a_row_that_is_written_twice_is_one_object(again):
    catalog = read(yolo(rows=ROWS + again))
    assert (objects(catalog), catalog.warnings) == (CLEAN, ["Dropped 1 repeated row: labels/train/a.txt."])


def test_two_outlines_with_one_box_are_two_objects():
    assert len(objects(read(yolo(rows="0 0 0 1 0 1 1\n0 0 0 0 1 1 1\n")))["a.jpg"]) == 2


@pytest.mark.parametrize(
    ("line", "namesake"),
    [
        ("images/gone.jpg", "gone.jpg"),
        ("images/val/gone.jpg", "gone.jpg"),
        ("/mnt/night/gone.jpg", "gone.jpg"),
        ("night/images/gone.jpg", "images/gone.jpg"),
    ],
)
def test_a_listed_image_that_is_missing_is_not_replaced_by_one_of_its_name(line, namesake):
    root = yolo("train: train.txt\nval: val.txt\n" + NAMES)
    write(root / "train.txt", "images/train/a.jpg\n")
    write(root / "val.txt", f"images/val/b.jpg\n{line}\n")
    image(root / namesake)
    with pytest.raises(DataError, match=rf"val\.txt, line 2: {line} cannot be found, and set/{namesake} may be"):
        read(root)


def test_lists_of_a_flat_folder_that_was_moved():
    root = yolo("train: train.txt\nval: val.txt\n" + NAMES, images=".", labels=".")
    write(root / "train.txt", "".join(f"data/obj/{name}\n" for name in SPLITS["train"]))
    write(root / "val.txt", "/content/obj/b.jpg\n")
    assert_clean(root)
