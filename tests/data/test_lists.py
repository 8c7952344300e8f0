"""Splits and labels that lists state are used, or the list is named in an error."""

import json

import pytest

from prunekit.data import ImageFolderDataModule, read
from prunekit.errors import DataError, PrunekitWarning
from tests.data.files import coco, coco_content, image, voc, voc_object, voc_xml, write


def make(*images, **lists):
    for name in images:
        image(f"set/{name}", (8, 8))
    for name, content in lists.items():
        write(f"set/{name}", content)
    return "set"


def labels(catalog):
    return {sample.id: catalog.classes[sample.labels[0]] for sample in catalog.samples}


def splits(catalog):
    return {name: sorted(sample.path.stem for sample in samples) for name, samples in catalog.splits.items()}


FOLDERS = ("ant/1.jpg", "ant/2.jpg", "bee/3.jpg", "bee/4.jpg")


def test_tiny_imagenet_has_its_stated_labels():
    lists = {
        "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62\nval_1.JPEG\tn01\t5\t5\t9\t9\n",
        "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t10\t63\t58\n",
        "wnids.txt": "n02\nn01\n",
        "words.txt": "n01\tgoldfish, Carassius auratus\nn02\tbee\n",
    }
    trained = ("train/n01/images/n01_0.JPEG", "train/n02/images/n02_0.JPEG")
    make(*trained, "val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG", **lists)
    data = ImageFolderDataModule("set", image_size=8)
    with pytest.warns(PrunekitWarning, match="Left out 1 image in no class folder: test/images/test_0"):
        assert data.classes == ["n01", "n02"]
    assert [label for _, label in data.dataset("val")] == [1, 0]
    assert splits(data.catalog) == {"train": ["n01_0", "n02_0"], "val": ["val_0", "val_1"]}


LABEL_LISTS = {
    "labels.csv": "id,breed\n1,ant\nmy 2,honey bee\n",
    "excel.csv": '\ufeffsep=;\r\nMy labels;\r\n"Label";"File name"\r\nant;1.jpg\r\n;\r\n"honey bee";my 2.jpg\r\n',
    "pandas.csv": ",image_path,label,source\n0,/home/me/1.jpg,ant,web\n1,D:\\x\\my 2.jpg,honey bee,web\n",
    "notes.csv": 'image,note,label\n1.jpg,"two\nlines, quoted",ant\nmy 2.jpg,,honey bee\n',
    "all_labels.txt": "1.jpg\tant\t1e1\t2\nmy 2.jpg\thoney bee\t3\tN/A\n",
    "annotations.txt": "1.jpg ant\nmy 2.jpg honey bee\n".encode("utf-16"),
    "gt.tsv": "images/1.jpg\tant\nimages/my 2.jpg\thoney bee\n",
    "metadata.jsonl": '{"file_name": "1.jpg", "label": "ant"}\n{"file_name": "my 2.jpg", "label": "honey bee"}\n',
    "labels.json": json.dumps({"1.jpg": "ant", "my 2.jpg": "honey bee"}),
    "classes.json": json.dumps({"ant": ["1"], "honey bee": ["my 2"]}),
}


@pytest.mark.parametrize("name", LABEL_LISTS)
def test_flat_folder_takes_its_labels_from_a_list(name):
    catalog = read(make("images/1.jpg", "images/my 2.jpg", **{name: LABEL_LISTS[name]}))
    assert labels(catalog) == {"images/1.jpg": "ant", "images/my 2.jpg": "honey bee"}
    assert catalog.warnings == []


SPLIT_LISTS = {
    "food-101": {
        "meta/train.txt": "ant/1\nbee/3",
        "meta/test.txt": "ant/2\nbee/4",
        "meta/test.json": '{"ant": ["ant/2"]}',
    },
    "indoor": {"TrainImages.txt": "ant/1.jpg\r\nbee/3.jpg\r\n", "TestImages.txt": "ant\\2.jpg\nbee\\4.jpg"},
    "caffe": {"train_list.txt": "ant/1.jpg 0\nbee/3.jpg 1\n", "testlist.txt": "ant/2.jpg 0\nbee/4.jpg 1\n"},
    "column": {"info.csv": "file,set\n1.jpg,train\n2.jpg,Test\n3.jpg,training\n4.jpg,test\n"},
    "flag": {"index.csv": "path,label,is_test\nant/1.jpg,ant,False\n2,ant,True\n3,bee,0\n4,bee,1\n"},
    "json": {"splits.json": json.dumps({"train": ["1.jpg", "3.jpg"], "test": ["2.jpg", "4.jpg"]})},
}


@pytest.mark.parametrize("form", SPLIT_LISTS)
def test_class_folders_take_their_splits_from_lists(form):
    catalog = read(make(*(f"images/{name}" for name in FOLDERS), **SPLIT_LISTS[form]))
    assert (splits(catalog), catalog.warnings) == ({"train": ["1", "3"], "test": ["2", "4"]}, [])
    assert list(labels(catalog).values()) == ["ant", "ant", "bee", "bee"]


def test_numbers_are_learnt_from_the_training_list_and_keep_their_order():
    lists = {"train.txt": "ant/1.jpg 1\nbee/3.jpg 0\n", "val.txt": "5.jpg 0\n6.jpg 1\n"}
    catalog = read(make("train/ant/1.jpg", "train/bee/3.jpg", "val/5.jpg", "val/6.jpg", **lists))
    assert catalog.classes == ["bee", "ant"]
    assert [sample.labels.tolist() for sample in catalog.splits["val"]] == [[0], [1]]


def test_folders_that_are_no_classes_give_way_to_the_list():
    rows = "file,label\npart/1.jpg,0\npart/2.jpg,10\ntest/3.jpg,2\n"
    catalog = read(make("part/1.jpg", "part/2.jpg", "test/3.jpg", **{"labels.csv": rows}))
    assert ([sample.labels[0] for sample in catalog.samples], splits(catalog)) == ([0, 10, 2], {"test": ["3"]})
    assert "taken from labels.csv" in catalog.warnings[0]


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("train/images", "test/images"), ("TrainSet", "test")],
)
def test_split_folders_are_not_classes(train, test):
    catalog = read(make(f"{train}/ant/1.jpg", f"{train}/bee/2.jpg", f"{test}/bee/3.jpg"))
    assert (catalog.classes, splits(catalog)) == (["ant", "bee"], {"train": ["1", "2"], "test": ["3"]})


def test_train_can_be_a_class():
    assert read(make("train/1.jpg", "car/2.jpg", "test tube/3.jpg")).classes == ["car", "test tube", "train"]


def test_other_text_files_change_nothing():
    others = {
        "LICENSE.txt": "ant/1.jpg CC-BY by someone\nant/2.jpg CC-BY by someone\n",
        "labels.txt": "1 ant\n2 bee\n",
        "md5.txt": "ant/1.jpg 3f\nant/2.jpg 4e\n",
        "cameras.csv": "file,camera\n1.jpg,x\n2.jpg,y\n3.jpg,x\n",
        "train_log.txt": "1 0.5\n",
        "notes.txt": b"caf\xe9",
        "ant/1.txt": "an ant",
    }
    catalog = read(make(*FOLDERS, **others))
    assert (list(labels(catalog).values()), catalog.splits, catalog.warnings) == (["ant", "ant", "bee", "bee"], {}, [])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.csv", "image,label\n1.jpg,ant\n2.jpg,bee\n", "line 3, labels ant/2.jpg 'bee', which disagrees"),
        ("labels.csv", "image,label\n1.jpg,ant\n1.jpg,bee\n", "one class"),
        ("labels.csv", "image,label\n1.jpg,café\n".encode("cp1252"), "line 2, is not utf-8"),
        ("train_test_split.txt", "11 0\n12 1\n", "seems to state splits"),
        ("list_eval_partition.txt", "1.jpg 0\n2.jpg 2\n", "seems to state splits"),
        ("setid.mat", b"MATLAB", "seems to state splits"),
        ("val.txt", "other.jpg\n", "seems to state splits"),
        ("info.csv", "image,split\n1.jpg,0\n", "in place of numbers"),
    ],
)
def test_list_that_cannot_be_followed_is_named(name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read(make(*FOLDERS, **{name: content}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.txt", "5.jpg 1\n"),
        ("ILSVRC2012_validation_ground_truth.txt", "490\n"),
        ("val/_classes.csv", "filename,ant,bee\n5.jpg,1,1\n"),
    ],
)
def test_validation_labels_that_cannot_be_matched_are_named(name, content):
    with pytest.raises(DataError, match=name):
        read(make("train/ant/1.jpg", "train/bee/2.jpg", "val/images/5.jpg", **{name: content}))


def test_missing_image_is_not_taken_from_another_class():
    catalog = read(make(*FOLDERS, **{"test.txt": "ant/1.jpg\nant/3.jpg\n"}))
    assert splits(catalog) == {"test": ["1"]}
    assert catalog.warnings == ["test.txt lists 1 name with no usable image: ant/3.jpg."]


def test_list_divides_a_training_folder():
    catalog = read(make(*(f"train/{name}" for name in FOLDERS), **{"val.txt": "2.jpg\n"}))
    assert splits(catalog) == {"train": ["1", "3", "4"], "val": ["2"]}
    assert "Followed val.txt" in catalog.warnings[0]


def test_folds_are_kept_apart_and_must_be_chosen():
    make(*FOLDERS, **{"train1.txt": "1\n3", "val1.txt": "2\n4", "train2.txt": "2\n4", "val2.txt": "1\n3"})
    with pytest.raises(DataError, match=r"train1, train2.*train_split"):
        ImageFolderDataModule("set").train_dataloader()
    data = ImageFolderDataModule("set", train_split="train2", val_split="val2")
    assert [sample.path.stem for sample in data.splits["val"]] == ["1", "3"]


def yolo():
    make("images/a.jpg", "images/b.jpg", **{"labels/a.txt": "0 .5 .5 .5 .5", "classes.txt": "cat"})


@pytest.mark.parametrize(
    "annotate", [lambda: coco(coco_content()), lambda: voc(a=voc_xml(voc_object()), b=voc_xml(filename="b.jpg")), yolo]
)
@pytest.mark.parametrize(
    "lists",
    [{"splits/train.txt": "a", "splits/valid.txt": "b.jpg"}, {"meta.csv": "image,split\na.jpg,train\nb.jpg,val"}],
)
def test_detection_sets_take_their_splits_from_lists(annotate, lists):
    annotate()
    catalog = read(make(**lists))
    assert (splits(catalog), catalog.warnings) == ({"train": ["a"], "val": ["b"]}, [])


def test_one_coco_file_states_splits_by_folder_or_by_key():
    content = coco_content(names=("train/a.jpg", "train/b.jpg", "test/c.jpg"))
    content["images"][1]["split"] = "valid"
    assert splits(read(coco(content))) == {"train": ["a"], "val": ["b"], "test": ["c"]}


def test_split_under_another_name_is_offered():
    make(*FOLDERS, **{"train.txt": "1\n2\n3", "dev.txt": "4"})
    with pytest.warns(PrunekitWarning, match="no val split.*It has dev"):
        ImageFolderDataModule("set").train_dataloader()
    assert [sample.id for sample in ImageFolderDataModule("set", val_split="dev").splits["val"]] == ["bee/4.jpg"]


BOX_LISTS = {
    "_annotations.txt": "a.jpg 10,20,60,70,0\nb.jpg 1,2,6,7,1 5,5,9,9,0\nc.jpg\n",
    "gt.txt": "a.jpg 10:20:60:70:cat\nb.jpg 1:2:6:7:dog\n",
    "labels.csv": 'image,label\na.jpg,"[0.1, 0.2, 0.6, 0.7]"\nb.jpg,"[0.1, 0.2, 0.5, 0.5]"\n',
    "train.csv": "image_id,PredictionString\na,cat 10 20 60 70\nb,dog 1 2 6 7\n",
    "annotations.csv": "a.jpg,10,20,60,70,cat\nb.jpg,1,2,6,7,dog\n",
    "ages, labels.txt": "a.jpg 31.5\nb.jpg 7.25\n",
}


@pytest.mark.parametrize("name", BOX_LISTS)
def test_boxes_and_measurements_in_a_list_are_not_class_names(name):
    make("train/a.jpg", "train/b.jpg", "train/c.jpg", **{f"train/{name}": BOX_LISTS[name], "_classes.txt": "cat\ndog"})
    with pytest.raises(DataError, match=f"{name}.*Boxes are read from VOC, COCO or YOLO"):
        read("set")


WIDE = ",".join(f"class {number}" for number in range(70))
ONE_HOT = {
    "roboflow": "filename, ant, honey bee\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
    "floats": "image;honey bee;ant;x\n1;0,0;1,0;0,0\n2;1,0E+00;0,0;0,0\n",
    "pandas": ",file,source,ant,honey bee\n0,1.jpg,web,True,False\n1,2.jpg,web,False,True\n",
    "many classes": f"filename,{WIDE},ant,honey bee\n1.jpg,{'0,' * 70}1,0\n2.jpg,{'0,' * 70}0,1\n",
}


@pytest.mark.parametrize("form", ONE_HOT)
def test_table_with_a_column_a_class(form):
    lists = {"train/_classes.csv": ONE_HOT[form], "valid/_classes.csv": "filename,ant,honey bee\n1.jpg,0,1\n"}
    catalog = read(make("train/1.jpg", "train/2.jpg", "valid/1.jpg", **lists))
    assert labels(catalog) == {"train/1.jpg": "ant", "train/2.jpg": "honey bee", "valid/1.jpg": "honey bee"}
    assert (splits(catalog), catalog.warnings) == ({"train": ["1", "2"], "val": ["1"]}, [])


def test_columns_of_flags_beside_class_folders_are_not_classes():
    catalog = read(make(*FOLDERS, **{"info.csv": "file,day,night\n1.jpg,1,0\n2.jpg,0,1\n3.jpg,1,0\n4.jpg,0,1\n"}))
    assert (catalog.classes, catalog.warnings) == (["ant", "bee"], [])


@pytest.mark.parametrize("row", ["4.jpg,0,0,#N/A", "4.jpg,0,1,1", "4.jpg,0,0.4,0.6"])
def test_table_with_a_row_that_marks_no_single_class_is_named(row):
    table = f"file,ant,bee,fly\n1.jpg,1,0,0\n2.jpg,0,1,0\n3.jpg,0,0,1\n{row}"
    with pytest.raises(DataError, match=r"_classes\.csv may state their labels"):
        read(make("1.jpg", "2.jpg", "3.jpg", "4.jpg", **{"_classes.csv": table}))
