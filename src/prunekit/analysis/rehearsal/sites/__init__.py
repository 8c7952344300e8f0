"""Finding the places where a model can be cut in other ways than by width, and rehearsing each on a copy."""

import functools
from collections.abc import Collection, Sequence

from torch import nn

from prunekit.analysis.rehearsal.sites.depth import depth_sites
from prunekit.analysis.rehearsal.sites.positions import resolution_sites, token_sites
from prunekit.analysis.rehearsal.sites.trial import SiteTrial
from prunekit.analysis.rehearsal.trial import Route
from prunekit.analysis.sites import DEPTH, RESOLUTION, TOKENS, Sites
from prunekit.graph import Graph
from prunekit.utils.failures import raise_machine_failure
from prunekit.utils.isolation import exact_float32, isolated
from prunekit.utils.user_code import raised_at


@isolated()
@exact_float32()
def find_sites(
    model: nn.Module,
    graph: Graph,
    routes: Sequence[Route],
    kinds: Collection[str],
    excluded: Collection[str] = (),
    tapped: Collection[str] = (),
) -> Sites:
    """The sites of these kinds. The first of `routes` is the one that cost is measured on.

    Args:
        excluded: The paths of modules that stay as they are.
        tapped: Those of modules that must go on running, on tensors of the same sizes.
    """
    trial = functools.cache(lambda: SiteTrial(model, graph, routes, excluded, tapped))
    sites = Sites([], len(graph.layers), len(graph.groups), {})
    branches = graph.structure.branches if graph.structure else []
    for kind, find in ((TOKENS, token_sites), (RESOLUTION, resolution_sites), (DEPTH, depth_sites)):
        if kind in kinds:
            try:
                can_apply = branches or kind == RESOLUTION
                found = find(trial(), sites.sites) if can_apply else "the model has no residual branch"
            except Exception as error:
                raise_machine_failure(error)
                found = f"the model fails in its rehearsal ({type(error).__name__}{raised_at(error)})"
            if isinstance(found, str):
                sites.passed_over[kind] = found
            else:
                sites.sites += found
    return sites
