"""Static INT8 quantisation of an ONNX file. It measures which layers INT8 hurts, and leaves those in float."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunekit.cost.timing import time_ratio
from prunekit.errors import ConfigError, ExportError, warn
from prunekit.exporting import onnx_file
from prunekit.exporting.agreement import Runner, first_line
from prunekit.exporting.int8.error import error_and_agreement
from prunekit.exporting.int8.quantizer import Quantizer
from prunekit.exporting.prepared import BATCH, PreparedModel
from prunekit.exporting.result import Exported, Quantized
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import forked_rng
from prunekit.utils.log import logger
from prunekit.utils.names import listing
from prunekit.utils.nested import items_of, tensors_in
from prunekit.utils.progress import Progress

_SAMPLES_IN_A_CALL = 8  # calibration holds every activation of a call
_COMPARED_SAMPLES, _SAMPLES_FOR_A_LAYER = 64, 16
_GOOD_ERROR = 0.1  # no layer is left in float to get below this
# A layer stays in float if it alone causes this error, and this share of the squared error that remains.
_HARMFUL_ERROR, _HARMFUL_SHARE = 0.06, 0.1
_MOST_IN_FLOAT = 1 / 3  # of the layers
_MOST_ERROR, _LEAST_AGREEMENT = 0.25, 0.8  # beyond these, the user is warned
_SHORTEST_TIMED = 1e-3  # in seconds; a shorter call is mostly overhead, so its time gives no warning

Inputs = list[Tensor]  # of one call


def quantize(prepared: PreparedModel, path: Path, exported: Exported, batches: Iterable[Any]) -> Quantized:
    """Replace the float file at `path`. `batches` is read once."""
    samples = 0

    def calls() -> Iterator[Inputs]:
        nonlocal samples
        for number, batch in enumerate([batches] if isinstance(batches, Tensor) else batches):
            for whole in _calls_of(prepared, exported, batch, number):
                for call in _in_small_calls(prepared, exported, whole):
                    samples += prepared.count_samples(call)
                    yield call

    with forked_rng(), _explaining_failure():
        stream, compared = calls(), []
        while samples < _COMPARED_SAMPLES and (more := list(islice(stream, 1))):
            compared += more
        if not compared:
            raise ConfigError("int8 holds no batch. Give a few batches of training images, prepared as in deployment.")
        share_for_a_layer = _SAMPLES_FOR_A_LAYER / samples
        quantizer, run_float = Quantizer(path), onnx_file.load(path, prepared)
        quantizer.calibrate(onnx_file.feed(prepared, call, quantizer.inputs) for call in chain(compared, stream))
        expected = list(map(run_float, compared))

        def error_of(layers: Collection[str], clip: bool, share: float = 1) -> float:
            run = onnx_file.runner(quantizer.quantized(layers, clip=clip), prepared)
            actual = list(map(run, compared[: math.ceil(share * len(compared))]))
            error = error_and_agreement(prepared, actual, expected[: len(actual)])[0]
            return math.inf if math.isnan(error) else error

        layers, clip = _choose(quantizer, error_of, share_for_a_layer)
        path.write_bytes(quantizer.quantized(layers, clip=clip))
        run = onnx_file.load(path, prepared)
        result = Quantized(samples, len(layers), *error_and_agreement(prepared, list(map(run, compared)), expected))
        run([tensor * 0 if tensor.is_floating_point() else tensor for tensor in prepared.example])  # no objects
    result.float_layers = [name for layer, name in quantizer.layers.items() if layer not in layers]
    result.speedup, seconds = _speedup(run, run_float, prepared.example)
    if prepared.is_detector and result.agreement is None:
        warn("The float file finds no object in the calibration images, so the INT8 file could not be compared.")
    if not (result.error <= _MOST_ERROR and (result.agreement is None or result.agreement >= _LEAST_AGREEMENT)):
        warn(f"INT8 changes this model a lot: {describe(result)} Score the file before you use it, or leave int8 out.")
    if result.speedup < 1 and seconds >= _SHORTEST_TIMED:
        warn(
            f"The INT8 file has {result.speedup:.2f} times the float file's speed on this processor, so it is only "
            "smaller. Time both where they will run, or leave int8 out."
        )
    return result


def describe(result: Quantized) -> str:
    same = "" if result.agreement is None else f", and {result.agreement:.1%} of its predictions are the same"
    left = f" Left in float: {listing(result.float_layers, 12)}." if result.float_layers else ""
    return (
        f"its outputs are {result.error:.1%} from the float file's (RMS){same}. "
        f"It runs {result.speedup:.2f} times as fast here.{left}"
    )


def _choose(quantizer: Quantizer, error_of: Callable[..., float], share_for_a_layer: float) -> tuple[set[str], bool]:
    """The layers to quantise, and whether to clip their ranges."""
    every = set(quantizer.layers)
    error, clip = min((error_of(every, clip), clip) for clip in (False, True))
    most = int(_MOST_IN_FLOAT * len(every))
    if error <= _GOOD_ERROR or not most:
        return every, clip
    harm = {}
    with Progress(logger.isEnabledFor(logging.INFO), "Trying each layer in INT8", len(every)) as progress:
        for layer in quantizer.layers:
            harm[layer] = error_of({layer}, clip, share_for_a_layer) ** 2
            progress.advance()
    ranked, best = sorted(harm, key=harm.__getitem__, reverse=True), (error, every)
    # Errors from different layers are nearly independent, so their squares add up.
    for count, layer in enumerate(ranked[:most]):
        remaining = sum(harm[other] for other in ranked[count:])
        if best[0] <= _GOOD_ERROR or harm[layer] < max(_HARMFUL_ERROR**2, _HARMFUL_SHARE * remaining):
            break
        layers = every - quantizer.with_readers(ranked[: count + 1])
        if layers and (error := error_of(layers, clip)) < best[0]:
            best = (error, layers)
    error, layers = best
    # The outliers that called for clipping may have gone with their layers.
    return layers, not clip if layers != every and error_of(layers, not clip) < error else clip


def _speedup(run: Runner, run_float: Runner, example: Inputs) -> tuple[float, float]:
    """How many times as fast `run` is, and the seconds that `run_float` takes."""
    ratio = time_ratio(lambda: run(example), lambda: run_float(example), torch.device("cpu"), error=0.02, seconds=2)
    return 1 / ratio.spread.median, ratio.seconds


def _in_small_calls(prepared: PreparedModel, exported: Exported, call: Inputs) -> list[Inputs]:
    batch_axes, is_free = prepared.free_axes({BATCH}), any(BATCH in shape for shape in exported.inputs.values())
    if not is_free:
        return [call]
    size = prepared.count_samples(call)
    return [
        [
            tensor.narrow(min(axes), start, min(_SAMPLES_IN_A_CALL, size - start)).contiguous() if axes else tensor
            for tensor, axes in zip(call, batch_axes, strict=True)
        ]
        for start in range(0, size, _SAMPLES_IN_A_CALL)
    ]


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_machine_failure(error)
        if not type(error).__module__.startswith("onnx"):
            raise
        raise ExportError(f"onnxruntime cannot run this model in INT8: {first_line(error)}. Leave int8 out.") from error


def _calls_of(prepared: PreparedModel, exported: Exported, batch: Any, number: int) -> list[Inputs]:
    """The calls for a batch, which may be the input itself, or a loader's `(input, target)` or dict that holds it."""
    readings = [batch]
    if isinstance(batch, Mapping) and prepared.keywords and batch.keys() >= set(prepared.keywords):
        readings = [[batch[name] for name in prepared.keywords]]
    elif isinstance(batch, list | tuple | Mapping):
        readings.append(list(items_of(batch).values())[: prepared.positionals])
    for reading in readings:
        tensors = tensors_in(reading)
        if calls := prepared.split_into_calls(exported.inputs, tensors):
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise ConfigError(f"Batch {number} of int8 holds NaN or infinity, so it gives no range. Leave it out.")
            if any(t.is_floating_point() != u.is_floating_point() for t, u in zip(tensors, calls[0], strict=False)):
                raise ConfigError(
                    f"Batch {number} of int8 holds {tensors[0].dtype} values, unlike the example. "
                    "Prepare the batches as the model gets them."
                )
            return calls
    raise ConfigError(
        f"Batch {number} of int8 holds tensors of shape {[list(t.shape) for t in tensors_in(batch)][:4]}, but the file "
        f"takes {list(exported.inputs.values())}. Give a list of batches that are each like example_input."
    )
