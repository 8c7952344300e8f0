"""Finding the features at the ends of a network's stages, or at its pyramid's levels."""

import math
from collections import Counter

from prunekit.distill.automatic.module_outputs import ModuleCall, Output
from prunekit.utils.torch_compat import DropoutNd

_STAGES = 3  # earlier ones are large to compare, and far from what the task needs


def stage_ends(candidates: list[Output], calls: Counter[str], samples: int) -> list[Output]:
    """For each of the last resolutions, the latest feature among those that the outermost modules return."""
    # The teacher drops nothing, so the student would learn to shrink what it keeps.
    noisy = {out.node for out in candidates if isinstance(out.call.module, DropoutNd) and out.call.module.p}
    best: dict[int, tuple[tuple[int, bool], Output]] = {}
    for output in candidates:
        if not output.feeds_layer or output.is_passed_on or output.node in noisy or output.shape[0] != samples:
            continue
        positions = math.prod(output.shape[1:]) // output.shape[output.channel_axis]
        enclosing = list(output.call.enclosing())
        if positions == 1 or any(map(_is_block, enclosing)):
            continue
        rank = (len(enclosing), calls[output.call.path] > 1)
        if positions not in best or rank <= best[positions][0]:
            best[positions] = (rank, output)
    ends = sorted((output for _, output in best.values()), key=candidates.index)
    ends = [output for output in ends if output.layers_before > 1] or ends  # a stem alone is no stage
    last_calls = {output.call for output in ends[-_STAGES:]}  # a pyramid comes with all its levels
    return [output for output in ends if output.call in last_calls]


def _is_block(call: ModuleCall) -> bool:
    """Whether the module keeps its input's shape. Inside it lie windows, heads and other shapes that are no stages."""
    return any(output.feeds_layer and output.shape in call.input_shapes[:1] for output in call.outputs)
