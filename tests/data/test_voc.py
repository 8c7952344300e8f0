import unicodedata
from pathlib import Path

import pytest

from prunekit.data import VOCDataModule, listing, read
from prunekit.data.formats import voc as reader
from prunekit.errors import DataError, PrunekitWarning
from tests.data.files import image, objects, voc, voc_object, voc_xml, write

CLEAN = voc_xml(voc_object())
CAT = {"a.jpg": [("cat", [4, 5, 20, 25])]}
PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
ORDINARY = {
    "flags": voc_xml(voc_object(extra="<pose>Left</pose><truncated>1</truncated><difficult>0</difficult>")),
    "decimals": voc_xml(voc_object(box=("4.0", "5.00", " 20.0 ", "2.5e1"))),
    "decimal commas": voc_xml(voc_object(box=("4,0", "5,00", "20,0", "25,0"))),
    "size 0x0": voc_xml(voc_object(), size=(0, 0)),
    "empty size": voc_xml(voc_object(), size=("", "")),
    "no extension": voc_xml(voc_object(), filename="a"),
    "wrong extension": voc_xml(voc_object(), filename="a.png"),
    "stale name": voc_xml(voc_object(), filename="IMG_1.jpg"),
    "windows path": voc_xml(voc_object(), filename="C:\\photos\\a.jpg"),
    "part first": voc_xml(voc_object(extra=PART)),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": ('<?xml version="1.0" encoding="UTF-16"?>' + CLEAN).encode("utf-16"),
    "utf-16 declared only": '<?xml version="1.0" encoding="utf-16"?>' + CLEAN,
    "blank first line": '\n<?xml version="1.0"?>' + CLEAN,
    "namespace": CLEAN.replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_file_reads_as_the_clean_one(form):
    catalog = read(voc(a=ORDINARY[form]))
    assert objects(catalog) == CAT
    assert catalog.warnings == []


def test_decimal_coordinates_keep_their_fractions():
    catalog = read(voc(a=voc_xml(voc_object(box=(4.25, "5,5", 20, 25)))))
    assert catalog.samples[0].boxes.tolist() == [[4.25, 5.5, 20, 25]]


@pytest.mark.parametrize(("encoding", "name"), [("GB2312", "猫"), ("Shift_JIS", "ねこ"), ("windows-1251", "кот")])
def test_declared_encoding_is_followed(encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc_xml(voc_object(name))
    assert read(voc("données", a=text.encode(encoding))).classes == [name]


def test_flag_is_true_only_for_1_true_or_yes():
    words = ["1", "true", " Yes ", "", "0", "Unspecified", "no", "2"]
    catalog = read(voc(a=voc_xml(*(voc_object(extra=f"<difficult>{word}</difficult>") for word in words))))
    assert catalog.samples[0].difficult.tolist() == [True] * 3 + [False] * 5


def test_bad_boxes_are_dropped_or_clipped_with_one_warning():
    point, outside = voc_object(box=(7, 7, 7, 7)), voc_object(box=(50, 5, 60, 9))
    catalog = read(
        voc(a=voc_xml(point, outside, voc_object(box=(20, 25, 4, 5))), b=voc_xml(voc_object(box=(-3, 5, 45, 25))))
    )
    assert objects(catalog) == {**CAT, "b.jpg": [("cat", [0, 5, 40, 25])]}
    assert catalog.warnings == [
        "Dropped 2 boxes with no size inside the image: Annotations/a.xml. Clipped 1 box to the image: "
        "Annotations/b.xml. Reordered the corners of 1 box: Annotations/a.xml."
    ]


def test_names_that_differ_in_case_spaces_or_unicode_form_are_one_class():
    names = ["Café", "Café", " café ", unicodedata.normalize("NFD", "CAFÉ"), "dog"]
    catalog = read(voc(a=voc_xml(*map(voc_object, names))))
    assert catalog.class_counts() == {"Café": 4, "dog": 1}
    assert "are one class" in catalog.warnings[0]


def test_root_is_found_in_either_unicode_form():
    voc(unicodedata.normalize("NFD", "données"), a=CLEAN)
    assert objects(read("données")) == CAT


def test_no_break_space_in_a_name_is_a_space():
    assert read(voc(a=voc_xml(voc_object("red\xa0cell")))).classes == ["red cell"]


def test_empty_training_list_is_not_replaced_by_every_image():
    write(voc(a=CLEAN, b=CLEAN) / "ImageSets/Main/train.txt", "")
    assert read("set").warnings == ["ImageSets/Main/train.txt is empty."]
    with pytest.raises(DataError, match="lists no annotated image"), pytest.warns(PrunekitWarning):
        VOCDataModule("set").train_dataloader()


def test_two_lists_of_one_split_are_joined():
    root = voc(a=CLEAN, b=CLEAN, c=CLEAN)
    write(root / "ImageSets/Main/val.txt", "a\nb\n")
    write(root / "ImageSets/Main/valid.txt", "b\nc\n")
    assert [sample.id for sample in read(root).splits["val"]] == ["a", "b", "c"]


def test_split_file_with_bom_crlf_and_blank_lines():
    root = voc(a=CLEAN, b=CLEAN, c=CLEAN)
    write(root / "ImageSets/Main/train.txt", "\ufeffa\r\n\r\n  b.jpg \r\n")
    write(root / "ImageSets/Main/val.txt", "c\n".encode("utf-16"))
    write(root / "ImageSets/Main/cat_train.txt", "a  1\nb -1\n")
    catalog = read(root)
    assert {name: [s.id for s in samples] for name, samples in catalog.splits.items()} == {
        "train": ["a", "b"],
        "val": ["c"],
    }
    assert catalog.warnings == []


def test_flat_folder_without_splits_gets_an_announced_seeded_split():
    for index in range(20):
        write(f"flat/{index}.xml", CLEAN)
        image(f"flat/{index}.JPG", format="JPEG")

    def split(seed):
        with pytest.warns(PrunekitWarning, match=f"held out.*split_seed={seed}"):
            return {name: [s.id for s in part] for name, part in VOCDataModule("flat", split_seed=seed).splits.items()}

    first = split(0)
    assert [len(first[name]) for name in ("train", "val", "test")] == [16, 2, 2]
    assert len({name for part in first.values() for name in part}) == 20
    assert split(0) == first != split(1)


def test_stray_files_change_nothing():
    root = voc(a=CLEAN)
    for stray in ("Annotations/._a.xml", "JPEGImages/._a.jpg", ".DS_Store", "__MACOSX/Annotations/a.xml", "Thumbs.db"):
        write(root / stray, b"\0\5\x16\7")
    (root / "loop").symlink_to(root.absolute())
    catalog = read(root)
    assert (objects(catalog), catalog.warnings) == (CAT, [])


def test_devkit_with_two_years_keeps_equal_names_apart():
    for year, name in (("VOC2007", "cat"), ("VOC2012", "dog")):
        root = voc(f"kit/{year}", a=voc_xml(voc_object(name)), b=CLEAN, c=CLEAN)
        image(root / "SegmentationClass/a.png")
        write(root / "ImageSets/Main/trainval.txt", "a\nc\n")
        write(root / "ImageSets/Main/test.txt", "b\n")
    data = VOCDataModule("kit", test_split="VOC2007/test", val_split="VOC2012/test")
    found = [(s.path.as_posix(), data.classes[s.labels[0]]) for s in data.splits["train"] if s.path.stem == "a"]
    assert found == [("kit/VOC2007/JPEGImages/a.jpg", "cat"), ("kit/VOC2012/JPEGImages/a.jpg", "dog")]
    assert [s.path.as_posix() for s in data.splits["test"]] == ["kit/VOC2007/JPEGImages/b.jpg"]


def test_annotation_never_borrows_another_splits_image():
    write("set/train/a.xml", CLEAN)
    write("set/valid/a.xml", CLEAN)
    image("set/valid/a.jpg")
    catalog = read("set")
    assert {name: len(samples) for name, samples in catalog.splits.items()} == {"val": 1}
    assert catalog.warnings == ["Left out 1 annotation whose image is missing: train/a.xml."]


def test_test_images_never_reach_training():
    root = voc(a=CLEAN, b=CLEAN, c=CLEAN)
    for split, names in (("train", "a\nb\nc"), ("val", "b"), ("test", "c")):
        write(root / f"ImageSets/Main/{split}.txt", names)
    with pytest.warns(PrunekitWarning, match="left out of training"):
        assert [sample.id for sample in VOCDataModule(root).splits["train"]] == ["a"]


def test_resized_image_is_announced():
    assert "<size> is not the image's size" in read(voc(a=voc_xml(voc_object(), size=(80, 60)))).warnings[0]


def test_boxes_of_an_image_that_was_shrunk_after_labelling_are_refused():
    with pytest.raises(DataError, match=r"a\.xml has boxes for an image of 80x60, but JPEGImages/a\.jpg is 40x30"):
        read(voc(a=voc_xml(voc_object(box=(30, 20, 70, 50)), size=(80, 60))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN[:60], "not readable XML"),
        ("", "not readable XML"),
        ('<!DOCTYPE a [<!ENTITY e "cat">]>' + voc_xml(voc_object("&e;")), "entities"),
        ("<annotation>" + "<a>" * 100_000, "limit of 64 deep"),
        (voc_xml(voc_object(box=("1,234", 5, 20, 25))), "thousands separator"),
        (voc_xml(voc_object(box=("NaN", 5, 20, 25))), "<xmin>: 'NaN' is not a number"),
        (voc_xml(voc_object(name=" ")), "object 1 has no <name>"),
        (voc_xml("<object><name>cat</name><polygon/></object>"), "0 <bndbox>"),
        (voc_xml(voc_object("café")).encode("cp1252"), "not utf-8 text"),
        ('<?xml version="1.0" encoding="klingon"?>' + CLEAN, "unknown encoding"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_ambiguous_file_is_named_with_its_cause(content, cause):
    with pytest.raises(DataError, match=rf"a\.xml.*{cause}"):
        read(voc(a=content))


def test_limits_on_size_and_depth(monkeypatch):
    root = voc(a=CLEAN)
    monkeypatch.setattr(reader, "MAX_XML_BYTES", 100)
    with pytest.raises(DataError, match=r"a\.xml is over the limit"):
        read(root)
    Path(root, *"d" * (listing.MAX_FOLDER_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(DataError, match="folders deep"):
        read(root)


def test_bccd_has_its_published_boxes_less_the_two_empty_ones(bccd):
    catalog = read(bccd)
    assert (len(catalog.samples), catalog.class_counts()) == (364, {"Platelets": 361, "RBC": 4153, "WBC": 372})
    assert catalog.warnings[0].startswith("Dropped 2 boxes")


CLASS_LISTS = {
    "vott": {"cat_train": "a.jpg 1\nb.jpg -1", "cat_val": "c.jpg 1", "dog_train": "a.jpg -1\nb.jpg 1", "dog_val": ""},
    "trains": {"train_train": "a  1", "traffic_light_train": "b\t0", "train_val": "c -1"},
    "beside a list": {"train": "a\nb", "cat_train": "c 1", "cat-valid": "c 1"},
    "numbered": {"train": "a 1\nb 2", "val": "c 1"},
}


@pytest.mark.parametrize("form", CLASS_LISTS)
def test_lists_for_each_class_give_the_splits_that_have_none_of_their_own(form):
    root = voc(a=CLEAN, b=CLEAN, c=CLEAN)
    for name, content in CLASS_LISTS[form].items():
        write(root / f"ImageSets/Main/{name}.txt", content)
    data = VOCDataModule(root)
    found = {name: sorted(sample.id for sample in samples) for name, samples in data.splits.items()}
    assert (found, data.catalog.warnings) == ({"train": ["a", "b"], "val": ["c"], "test": []}, [])
