"""Measuring a model against its dense form, which is rebuilt from what surgery recorded."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from prunekit.cost.counting import Cost, measure
from prunekit.cost.timing import Spread, describe, time_in_turns
from prunekit.errors import TraceError
from prunekit.graph.samples import whole_batches
from prunekit.graph.structure import structure_of
from prunekit.graph.tape import record
from prunekit.program import Program, Step
from prunekit.report.record import LayerFigures, LayerRow, ModelFigures, Report
from prunekit.surgery import with_dense_shapes
from prunekit.surgery.edits import edits_of, set_edits
from prunekit.surgery.origins import origins
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.isolation import isolated
from prunekit.utils.model_copies import scratch_copy, working_copy
from prunekit.utils.names import without_compile_wrapper
from prunekit.utils.nested import map_nested

_LATENCY_ROUNDS = 15


def compare(model: nn.Module, program: Program, *, latency: bool = False) -> Report:
    """Measure on copies, so that the model and the RNGs are left as they were."""
    pruned_model = working_copy(model)
    pruned, sample, _ = measure(pruned_model, [program])
    dense_model = with_dense_shapes(working_copy(model))
    dense, _, _ = measure(dense_model, [sample])
    dense_bytes, pruned_bytes = _weight_bytes(model)
    dense_widths, pruned_widths = _widths(dense_model), _widths(pruned_model)
    report = Report(
        type(model).__name__,
        sample.input_shapes(),
        ModelFigures(*_figures(dense), dense_bytes),
        ModelFigures(*_figures(pruned), pruned_bytes),
        [
            LayerRow(
                path,
                LayerFigures(*_figures(dense.layers.get(path)), dense_widths[path]),
                LayerFigures(*_figures(pruned.layers.get(path)), pruned_widths.get(path, dense_widths[path] and 0)),
            )
            for path in dense_widths
            if path in dense.layers or path in pruned.layers
        ],
        samples=sample.samples,
    )
    if latency:
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        runs = {"dense": dense_model, "pruned": pruned_model}
        with isolated():
            calls = {name: functools.partial(sample.run, copy) for name, copy in runs.items()}
            seconds = time_in_turns(calls, device, rounds=_LATENCY_ROUNDS)
        report.dense.latency_ms, report.pruned.latency_ms = (
            [1000 * value / sample.samples for value in Spread.of(seconds[name])] for name in runs
        )
        report.timed_on = describe(device)
    return report


def one_sample(model: nn.Module, programs: Sequence[Program], shapes: Sequence[Sequence[int]] = ()) -> Program:
    """The first of `programs` that runs, on one sample; with inputs of the recorded `shapes`, if it takes them."""
    copy = working_copy(model)
    _, program, _ = measure(copy, programs)
    with isolated():
        if structure_of(record(copy, program)).is_steered:  # one sample says little
            return measure(copy, whole_batches(programs, copy))[1]
    today = program.input_shapes()
    if today == list(shapes) or list(map(len, today)) != list(map(len, shapes)):
        return program
    wanted = {tuple(old): new for old, new in zip(today, shapes, strict=True)}

    def refill(tensor: Tensor) -> Tensor:
        shape = torch.Size(wanted.get(tuple(tensor.shape), tensor.shape))
        return tensor.flatten()[torch.arange(shape.numel()) % tensor.numel()].view(shape) if tensor.numel() else tensor

    first, *rest = program.steps
    refilled = Step(first.target, *map_nested(refill, (first.args, first.kwargs)))
    try:
        return measure(copy, [replace(program, steps=(refilled, *rest))])[1]
    except TraceError:
        return program


def _figures(cost: Cost | None) -> tuple[int, int, int, int]:
    return (cost.macs, cost.flops, cost.params, cost.activations) if cost else (0, 0, 0, 0)


def _widths(model: nn.Module) -> dict[str, int | None]:
    def width(module: nn.Module) -> int | None:
        found = getattr(module, "out_channels", None) or getattr(module, "out_features", None)
        return found if isinstance(found, int) and getattr(module, "weight", None) is not None else None

    return {without_compile_wrapper(path): width(module) for path, module in model.named_modules()}


def _weight_bytes(model: nn.Module) -> tuple[int, int]:
    """Dense and today's, with tied tensors counted once."""
    places = named_tensors(model)
    tensors = {places[key].tensor: torch.Size(origin["dense"]).numel() for key, origin in origins(model).items()}
    dense, today = sum(dense * t.element_size() for t, dense in tensors.items()), sum(t.nbytes for t in tensors)
    if edits_of(model):
        set_edits(whole := scratch_copy(model, share_parameters=True), {})
        dense = _weight_bytes(whole)[0]
    return dense, today
