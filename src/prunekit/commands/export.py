"""`prunekit export`: write a checkpoint as ONNX, torch.export or safetensors, and score the file."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from prunekit.commands import Parser
from prunekit.commands.shared.arguments import check_not_an_input
from prunekit.commands.shared.loading import Loaded, add_model_options, add_shape_option, load, noise_for
from prunekit.errors import ConfigError, nearest, warn
from prunekit.exporting import Exported, check_target, describe_inputs, export_quietly
from prunekit.exporting.evaluation import LOADERS, forward_through_file
from prunekit.exporting.int8 import describe
from prunekit.report.numbers import short
from prunekit.report.table import aligned
from prunekit.utils.files import file_name, file_size
from prunekit.utils.forwards import has_forward
from prunekit.utils.hooks import wrap_method
from prunekit.utils.isolation import forked_rng
from prunekit.utils.log import show
from prunekit.utils.nested import map_nested
from prunekit.utils.options import check_whole

_CALIBRATION_SAMPLES = 128


def main(argv: Sequence[str]) -> None:
    options, overrides = _parser().parse_known_args(argv)
    path = options.output
    check_whole("--int8", options.int8, least=1, optional=True)
    is_graph = check_target(path, int8=bool(options.int8)) in LOADERS
    if options.evaluate and not is_graph:
        raise ConfigError(f"--evaluate runs .onnx and .pt2 files. Score {path} with `prunekit validate --ckpt_path`.")

    loaded = load(options.config, options.ckpt_path, overrides)
    check_not_an_input(path, loaded.inputs)
    if not options.ckpt_path:
        warn("Without --ckpt_path the weights are those that the recipe starts from.")
    network = _part(loaded, options.part, must_run=is_graph)
    example = noise_for(network, options.input_shape) if options.input_shape else loaded.example_input()
    batches = _calibration_batches(loaded, network, options.int8) if options.int8 else None
    classes = getattr(loaded.module, "classes", None)
    exported = export_quietly(network, example, path, classes, options.dynamic_size, batches)
    show("\n".join(_summary(path, exported)))
    if options.evaluate:
        ours = loaded.evaluate(options.evaluate)
        with forward_through_file(network, example, path, exported):
            theirs = loaded.evaluate(options.evaluate)
        rows = [
            (name, f"{ours[name]:.5f}", f"{theirs[name]:.5f}", f"{theirs[name] - ours[name]:+.5f}") for name in ours
        ]
        print("\n" + aligned([("", "torch", str(file_name(path)), "difference"), *rows]))


def _parser() -> argparse.ArgumentParser:
    parser = Parser("export", "Write a deployable file, load it again, and compare it with the model.")
    add_model_options(parser)
    parser.add_argument("-o", "--output", required=True, help="a .onnx, .pt2 or .safetensors file")
    parser.add_argument(
        "--evaluate", nargs="?", const="val", choices=("val", "test"), help="score the model and the file on a split"
    )
    parser.add_argument("--dynamic_size", action="store_true", help="leave every size free that the model lets vary")
    parser.add_argument(
        "--int8",
        nargs="?",
        const=_CALIBRATION_SAMPLES,
        type=int,
        metavar="SAMPLES",
        help=f"quantise the ONNX file, calibrated on this many training samples; default: {_CALIBRATION_SAMPLES}",
    )
    parser.add_argument("--part", metavar="PATH", help="export this submodule of your LightningModule")
    add_shape_option(parser)
    return parser


def _summary(path: str, exported: Exported) -> list[str]:
    lines = [f"Wrote {path} ({short(file_size(path), 'B')})."]
    if exported.checked:
        which = "The float file" if exported.int8 else "Reloaded, it"
        lines += [
            f"inputs:  {describe_inputs(exported)}",
            "outputs: " + ", ".join(exported.outputs),
            f"{which} agrees with the model on {exported.checked} inputs, to {exported.difference:.1g}.",
        ]
    if int8 := exported.int8:
        lines.append(f"With {int8.layers} layers in INT8, calibrated on {int8.samples} samples, {describe(int8)}")
    return lines


def _part(loaded: Loaded, path: str | None, *, must_run: bool) -> nn.Module:
    parts = dict(loaded.module.named_modules())
    if path is None:
        if must_run and not has_forward(loaded.network):
            children = ", ".join(name for name, _ in loaded.module.named_children())
            raise ConfigError(
                f"{type(loaded.module).__name__} has no forward method. Name its network with --part: {children}."
            )
        return loaded.network
    if path not in parts:
        raise ConfigError(f"The module has no part {path!r}. Nearest: {nearest(path, parts)}.")
    return parts[path]


def _calibration_batches(loaded: Loaded, network: nn.Module, samples: int) -> list[Any]:
    """What `network` gets when training batches go through `validation_step`, which may normalise or resize them.

    Not validation batches, since the file may be scored on those.
    """
    source = loaded.data or loaded.module
    batches, inputs = _training_batches(source, samples), []

    def record(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs.append(map_nested(lambda tensor: tensor.to("cpu", copy=True), (*args, kwargs) if args else kwargs))
        return forward(*args, **kwargs)

    if type(loaded.module).validation_step.__qualname__ != "LightningModule.validation_step":
        loader: Any = DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type]
        with ExitStack() as stack:
            stack.callback(wrap_method(network, "forward", record))
            stack.callback(vars(source).pop, "val_dataloader")
            vars(source)["val_dataloader"] = lambda: loader
            loaded.evaluate("val")
    return inputs or batches  # the steps may bypass `forward`, which then takes the batch's input as it is


def _training_batches(source: Any, samples: int) -> list[Any]:
    batches = []
    with forked_rng(0):
        source.prepare_data()
        source.setup("fit")
        loader = source.train_dataloader()
        for batch in loader[0] if isinstance(loader, list) else loader:
            batches.append(batch)
            parts = [batch] if isinstance(batch, Tensor) else batch.values() if isinstance(batch, Mapping) else batch
            if (samples := samples - len(next(iter(parts)))) <= 0:
                break
    return batches
