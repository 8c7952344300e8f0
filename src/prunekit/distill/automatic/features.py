"""Finding the features at the ends of a network's stages, or at its pyramid's levels."""

from collections import Counter

from prunekit.distill.automatic.module_outputs import ModuleCall, Output

_STAGES = 3  # earlier ones are large to compare, and far from what the task needs


def stage_ends(candidates: list[Output], calls: Counter[str], samples: int) -> list[Output]:
    """For each of the last resolutions, the latest feature among those that the outermost modules return."""
    best: dict[tuple[int, ...], tuple[tuple[int, bool], Output]] = {}
    for output in candidates:
        positions = _positions(output)
        if not output.feeds_layer or output.is_passed_on or len(output.shape) < 3 or output.shape[0] != samples:
            continue
        enclosing = list(output.call.enclosing())
        if max(positions) == 1 or any(map(_is_block, enclosing)):
            continue
        rank = (len(enclosing), calls[output.call.path] > 1)
        if positions not in best or rank <= best[positions][0]:
            best[positions] = (rank, output)
    ends = sorted((output for _, output in best.values()), key=candidates.index)
    last_calls = {output.call for output in ends[-_STAGES:]}  # a pyramid comes with all its levels
    return [output for output in ends if output.call in last_calls]


def _positions(output: Output) -> tuple[int, ...]:
    return tuple(output.shape[2:] if output.channel_axis == 1 else output.shape[1:-1])


def _is_block(call: ModuleCall) -> bool:
    """Whether the module keeps its input's shape. Inside it lie windows, heads and other shapes that are no stages."""
    return any(output.feeds_layer and output.shape in call.input_shapes[:1] for output in call.outputs)
