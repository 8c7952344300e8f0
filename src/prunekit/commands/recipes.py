"""`prunekit recipes`: list the bundled recipes and callback fragments, or copy one out."""

import os
from collections.abc import Sequence
from pathlib import Path

from prunekit.commands import Parser
from prunekit.errors import ConfigError, nearest
from prunekit.utils.files import file_name, is_file, is_folder, join, read_bytes, write_text
from prunekit.utils.log import show


def main(argv: Sequence[str]) -> None:
    parser = Parser("recipes", "List the bundled recipes and callback fragments, or copy one out.")
    parser.add_argument("name", nargs="?", help="the one to copy")
    parser.add_argument("destination", nargs="?", default=".", help="a folder or a file; - prints it (default: here)")
    parser.add_argument("--force", action="store_true", help="replace a file that differs")
    options = parser.parse_args(argv)
    files = bundled()
    if options.name is None:
        width = max(map(len, files))
        for title, file in files.items():
            summary = file.read_text(encoding="utf-8").partition("\n")[0].strip('#" ')
            print(f"{title:<{width}}  {summary}")
        print("\n`prunekit recipes NAME [DESTINATION]` copies one out.")
        return
    if (name := find(options.name)) is None:
        raise ConfigError(f"There is no recipe {options.name!r}. Nearest: {nearest(options.name, files)}.")
    text, target = files[name].read_text(encoding="utf-8"), options.destination
    if options.destination == "-":
        print(text, end="")
        return
    if is_folder(target) or target.endswith(("/", os.sep)) or not file_name(target).suffix:
        target = join(target, Path(name).name).removeprefix(f".{os.sep}")
    if is_file(target) and not options.force and read_bytes(target) != text.encode():
        raise ConfigError(f"{target} exists, and differs. Name another destination, or pass --force to replace it.")
    write_text(target, text)
    show(f"Wrote {target}")


def bundled() -> dict[str, Path]:
    """Each file by its name: `bccd_ssd.yaml`, `callbacks/lasso.yaml`."""
    package = Path(__file__).parents[1]
    # An editable install runs from the checkout, which has them at its top.
    home = package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
    files = [file for folder in ("recipes", "callbacks") for file in sorted((home / folder).rglob("*"))]
    return {
        file.relative_to(home).as_posix().removeprefix("recipes/"): file
        for file in files
        if file.suffix in (".yaml", ".py")
    }


def find(name: str) -> str | None:
    """The bundled file that `name` means, with or without its folder and suffix."""
    name = name.removeprefix("recipes/")
    keys = list(bundled())
    exact = [key for key in keys if name in (key, key.rpartition(".")[0])]
    return next(iter(exact or [key for key in keys if name in (Path(key).name, Path(key).stem)]), None)
