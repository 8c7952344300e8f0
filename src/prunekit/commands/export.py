"""`prunekit export`: write a checkpoint as ONNX, torch.export or safetensors, and score the file."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from prunekit.commands import Parser
from prunekit.commands.loading import Loaded, add_model_options, load
from prunekit.commands.running import add_shape_option, noise_for
from prunekit.errors import ConfigError, nearest, warn
from prunekit.exporting import check_target, export
from prunekit.exporting.stand_in import LOADERS, file_in_place_of
from prunekit.report.table import aligned, shapes, short
from prunekit.utils.forwards import has_forward


def main(argv: Sequence[str]) -> None:
    parser = Parser("export", "Write a deployable file, load it again, and compare it with the model.")
    add_model_options(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, help="a .onnx, .pt2 or .safetensors file")
    parser.add_argument(
        "--evaluate", nargs="?", const="val", choices=("val", "test"), help="score the model and the file on a split"
    )
    parser.add_argument("--part", metavar="PATH", help="export this submodule of your LightningModule")
    add_shape_option(parser)
    options, overrides = parser.parse_known_args(argv)
    path = options.output
    check_target(path)
    if options.evaluate and path.suffix not in LOADERS:
        raise ConfigError(f"--evaluate runs .onnx and .pt2 files. Score {path} with `prunekit validate --ckpt_path`.")
    if options.ckpt_path and path.resolve() == Path(options.ckpt_path).resolve():
        raise ConfigError(f"--output would replace the checkpoint {path}. Choose another name.")

    loaded = load(options.config, options.ckpt_path, overrides)
    if not options.ckpt_path:
        warn("Without --ckpt_path the weights are those that the recipe starts from.")
    network = _part(loaded, options.part, must_run=path.suffix in LOADERS)
    example = noise_for(network, options.input_shape) if options.input_shape else loaded.example_input()
    exported = export(network, example, path, classes=getattr(loaded.module, "classes", None))
    print(f"Wrote {path} ({short(path.stat().st_size, 'B')}).")
    if exported.checked:
        print("inputs:  " + "; ".join(f"{name} [{shapes([shape], ', ')}]" for name, shape in exported.inputs.items()))
        print("outputs: " + ", ".join(exported.outputs))
        print(f"Reloaded, it agrees with the model on {exported.checked} inputs, to {exported.difference:.1g}.")
    if options.evaluate:
        ours = loaded.evaluate(options.evaluate)
        with file_in_place_of(network, example, path, exported):
            theirs = loaded.evaluate(options.evaluate)
        rows = [
            (name, f"{ours[name]:.5f}", f"{theirs[name]:.5f}", f"{theirs[name] - ours[name]:+.5f}") for name in ours
        ]
        print("\n" + aligned([("", "torch", path.name, "difference"), *rows]))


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
