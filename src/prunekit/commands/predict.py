"""`prunekit predict`: write a checkpoint's predictions as JSON, and draw detections."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import ImageDraw
from torch import Tensor

from prunekit.commands.shared.arguments import check_not_an_input
from prunekit.commands.trainer_cli import build_cli
from prunekit.data.base import ReadyDataModule
from prunekit.data.catalog import Sample, counted
from prunekit.data.detection import DetectionDataModule
from prunekit.data.images import load_image
from prunekit.errors import ConfigError, warn
from prunekit.tasks import ClassificationTask
from prunekit.utils.files import atomic_path, is_folder, join, local_path, write_text
from prunekit.utils.log import show

Row = dict[str, Any]
_COLOURS = ("#d62728", "#1f77b4", "#2a8c2a", "#9467bd", "#c75b00", "#8c564b", "#c2188b", "#0b8793")


def main(argv: Sequence[str]) -> None:
    cli = build_cli("predict", argv, _add_options)
    options, data = cli.config, cli.datamodule
    output = join(options.output, "predictions.json") if is_folder(options.output) else options.output
    if not 0 <= options.draw_threshold <= 1:
        raise ConfigError(f"draw_threshold is a score between 0 and 1, not {options.draw_threshold}.")
    if options.draw and not isinstance(data, DetectionDataModule):
        raise ConfigError("--draw is for detectors that read their images through one of prunekit's data modules.")
    check_not_an_input(output, cli.inputs)
    if isinstance(data, ReadyDataModule):
        _check_data_stays(data, output, options.draw)
    batches = cli.run()
    if not isinstance(data, ReadyDataModule):
        rows: list[Any] = batches
    else:
        samples = data.dataset("predict").samples
        names = getattr(cli.model, "classes", None) or (data.classes if data.hparams["root"] else [])
        results = [result for batch in batches for result in batch]
        if isinstance(cli.model, ClassificationTask):
            rows = [_best_class(sample, result, names) for sample, result in zip(samples, results, strict=False)]
        elif all(isinstance(result, Mapping) and {"boxes", "scores", "labels"} <= set(result) for result in results):
            found = list(_detections(samples, results, names, data))
            rows = [row for image in found for row in image]
            if options.draw:
                _draw(samples, found, options.draw, options.draw_threshold)
        elif options.draw:
            raise ConfigError("--draw needs a predict_step that returns boxes, scores and labels for each image.")
        else:
            rows = batches
    write_text(output, json.dumps(rows, default=_plain) + "\n")
    show(f"Wrote {counted(len(rows), 'prediction')} to {output}")


def _add_options(parser: Any) -> None:
    parser.add_argument("--output", type=str, default="predictions.json", help="The JSON file to write.")
    parser.add_argument("--draw", type=str | None, help="A folder for the images with their detections drawn in.")
    parser.add_argument("--draw_threshold", type=float, default=0.5, help="The lowest score that is drawn.")


def _check_data_stays(data: ReadyDataModule, output: str, drawings: str | None) -> None:
    """Among the data, only earlier predictions may be replaced: any other file there may be an annotation."""
    target = local_path(output)
    if target and target.is_file() and not _holds_predictions(target):
        for source in filter(None, (data.hparams["root"], data.hparams["predict_images"])):
            if target.resolve().is_relative_to(Path(source).expanduser().resolve()):
                raise ConfigError(f"Writing {output} would replace a file of the data set. Choose another --output.")
    if drawings and (folder := local_path(drawings)):
        samples = data.dataset("predict").samples
        targets = {(folder / name).resolve() for name in _drawing_names(samples)}
        if replaced := [sample.path for sample in samples if sample.path.resolve() in targets]:
            raise ConfigError(f"A drawing would replace the image {replaced[0]}. Choose another folder for --draw.")


def _holds_predictions(path: Path) -> bool:
    try:
        rows = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(rows, list) and all(isinstance(row, dict) and {"image_id", "score"} <= set(row) for row in rows)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ConfigError(f"predict_step returned a {type(value).__name__}. Return tensors, numbers, lists or dicts.")
    return value.tolist()


def _name(names: Sequence[str], label: int) -> str:
    return names[label] if 0 <= label < len(names) else str(label)


def _best_class(sample: Sample, probabilities: Tensor, names: Sequence[str]) -> Row:
    label = int(probabilities.argmax())
    return {"image_id": sample.id, "label": label, "class": _name(names, label), "score": probabilities[label].item()}


def _detections(
    samples: Sequence[Sample], results: Sequence[Mapping[str, Tensor]], names: Sequence[str], data: ReadyDataModule
) -> Iterator[list[Row]]:
    """Each image's COCO results. With COCO data, the ids are those of the image's own file."""
    own_labels: dict[int, int] = {}
    if any(sample.category_ids for sample in samples):
        own_labels = {int(label): own for own, label in enumerate(data.model_labels())}
    unlisted = set()
    for sample, result in zip(samples, results, strict=False):
        rows = []
        columns = (result[key].tolist() for key in ("boxes", "scores", "labels"))
        for (left, top, right, bottom), score, label in zip(*columns, strict=True):
            name = _name(names, label - 1)
            category = sample.category_ids.get(own_labels.get(label - 1, -1)) if sample.category_ids else label
            if category is None:
                unlisted.add(name)
                continue
            box = [left, top, right - left, bottom - top]  # not rounded: that can move an IoU across a threshold
            row = {"image_id": sample.id, "category_id": category, "bbox": box, "score": score}
            rows.append({**row, "file_name": sample.path.name, "category": name})
        yield rows
    if unlisted:
        warn(f"Left out the detections of {', '.join(sorted(unlisted))}: the COCO file has no id for them.")


def _drawing_names(samples: Sequence[Sample]) -> list[str]:
    # The whole name stays, so that no drawing can replace its own photograph.
    names = [f"{sample.path.name}.drawn.jpg" for sample in samples]
    return names if len(set(names)) == len(names) else [f"{index}_{name}" for index, name in enumerate(names)]


def _draw(samples: Sequence[Sample], found: Sequence[list[Row]], folder: str, threshold: float) -> None:
    for sample, rows, name in zip(samples, found, _drawing_names(samples), strict=False):
        image = load_image(sample.path, sample.size)
        pen = ImageDraw.Draw(image)
        size = max(10, max(image.size) // 50)
        for row in reversed([row for row in rows if row["score"] >= threshold]):
            left, top, width, height = row["bbox"]
            colour = _COLOURS[sum(row["category"].encode()) % len(_COLOURS)]
            pen.rectangle((left, top, left + width, top + height), outline=colour, width=max(1, size // 6))
            # Pillow's own font has no letters beyond ASCII.
            text = f"{row['category'] if row['category'].isascii() else row['category_id']} {row['score']:.2f}"
            corner = (left, max(0, top - size - 2))
            pen.rectangle(pen.textbbox(corner, text, font_size=size), fill=colour)
            pen.text(corner, text, fill="white", font_size=size)
        # In memory first: Pillow does not notice when a full disk takes only a part of what it writes to a file.
        image.save(encoded := io.BytesIO(), "JPEG", quality=90)
        with atomic_path(join(folder, name)) as draft:
            draft.write_bytes(encoded.getvalue())
    show(f"Drew {counted(len(found), 'image')} in {folder}")
