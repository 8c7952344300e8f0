import json

import pytest

from prunekit.cli import main
from prunekit.data import VOCDataModule, read
from prunekit.errors import DataError, PrunekitWarning
from tests.data.files import image, voc, voc_object, voc_xml, write

CONTROLS = {"\x1b[2J": r"\x1b[2J", "\x9b31m": r"\x9b31m", "\rx": r"\rx", "\nx": r"\nx", "\u202ex": r"\u202ex"}


@pytest.mark.parametrize(("raw", "shown"), CONTROLS.items())
def test_control_characters_in_file_names_are_shown_escaped(raw, shown, capsys):
    root = voc(f"set{raw}", a=voc_xml(voc_object()))
    image(root / f"JPEGImages/b{raw}.jpg")
    assert main(["data", str(root)]) == 0
    printed = capsys.readouterr().out
    assert f"set{shown}: " in printed
    assert f"b{shown}.jpg" in printed
    with pytest.warns(PrunekitWarning) as caught:
        assert VOCDataModule(root).classes == ["cat"]
    assert f"b{shown}.jpg" in str(caught[0].message)
    write(root / f"Annotations/b{raw}.xml", "<broken")
    with pytest.raises(DataError) as error:
        read(root)
    assert f"b{shown}.xml" in str(error.value)
    assert str(error.value).isprintable()


def test_class_name_is_shown_escaped_and_kept_as_it_is(capsys):
    voc(a=voc_xml(voc_object("café\x9b31m")))
    assert main(["data", "set"]) == 0
    assert r"café\x9b31m" in capsys.readouterr().out
    assert main(["data", "set", "--json"]) == 0
    printed = capsys.readouterr().out
    assert "\x9b" not in printed
    assert json.loads(printed)["classes"] == ["café\x9b31m"]
