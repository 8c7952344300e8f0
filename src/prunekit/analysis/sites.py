"""The places where a model can be cut in other ways than by width, as plain data, and what each cut leaves to run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from prunekit.surgery.edits import Edits
from prunekit.surgery.merging import merged_count
from prunekit.utils.names import listing, without_compile_wrapper

WIDTH, DEPTH, TOKENS, RESOLUTION = KINDS = ("width", "depth", "tokens", "resolution")
DEFAULT_CUTS = (WIDTH, DEPTH, TOKENS)


@dataclass
class Site:
    """A residual branch, the input of a block of tokens, or the input image. Level 0 leaves it as it is.

    Attributes:
        name: A module's path.
        edits: For each level.
        layers: The positions in the graph's layers of those that it concerns.
        sizes: For tokens: how many come, and how many of those are special. For resolution: the height at each level.
        scales: For resolution: at each level, the share of its positions that each of `layers` still has.
        channels: For tokens: how many of a token's channels each unit of each group is, and then how many are fixed.
    """

    kind: str
    name: str
    edits: list[Edits] = field(repr=False)
    layers: np.ndarray = field(repr=False)
    sizes: list[int] = field(default_factory=list)
    scales: np.ndarray | None = field(default=None, repr=False)
    channels: np.ndarray | None = field(default=None, repr=False)


def passing(sites: list[Site], holds: Callable[[list[Site]], bool]) -> list[Site]:
    """The sites that pass a test. Most do, so they are tried all at once, and then by halves."""
    if not sites or holds(sites):
        return sites
    half = len(sites) // 2
    return passing(sites[:half], holds) + passing(sites[half:], holds) if half else []


def furthest_edits(sites: list[Site]) -> Edits:
    return {key: numbers for site in sites for key, numbers in site.edits[-1].items()}


@dataclass
class Sites:
    """A model's sites, with those for tokens in forward order.

    Attributes:
        layer_count, group_count: Of the graph.
        passed_over: For each kind that was looked for and has no site, why.
    """

    sites: list[Site]
    layer_count: int
    group_count: int
    passed_over: dict[str, str]

    def highest(self) -> np.ndarray:
        return np.array([len(site.edits) - 1 for site in self.sites], int)

    def are_of(self, kinds: Collection[str]) -> np.ndarray:
        return np.array([site.kind in kinds for site in self.sites], bool)

    def edits(self, levels: np.ndarray) -> Edits:
        chosen = (site.edits[level] for site, level in zip(self.sites, levels, strict=True))
        return {key: numbers for edits in chosen for key, numbers in edits.items()}

    def scales(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The share of its positions that each layer still runs on, and the FLOPs of merging, as `channels`."""
        scales, tokens, flops = np.ones(self.layer_count), np.ones(self.layer_count), np.zeros(self.group_count + 1)
        for index in np.flatnonzero(levels):
            site, level = self.sites[index], levels[index]
            if site.kind == TOKENS:
                (dense, special), ((_, parts),) = site.sizes, site.edits[level].values()
                others = round(dense * tokens[site.layers[0]]) - special
                tokens[site.layers] = (special + others - merged_count(others, parts)) / dense
                flops += 2 * (others - others // 2) * (others // 2) * np.asarray(site.channels)
            else:
                scales[site.layers] *= 0 if site.scales is None else site.scales[level]
        return scales * tokens, flops

    def describe(self, levels: np.ndarray) -> list[str]:
        """What has been cut, in a phrase for each kind."""
        cut = [(site, level) for site, level in zip(self.sites, levels, strict=True) if level]
        phrases = []
        if names := [without_compile_wrapper(site.name) for site, _ in cut if site.kind == DEPTH]:
            branches = "residual branch" if len(names) == 1 else "residual branches"
            phrases.append(f"{len(names)} {branches} ({listing(names, 4)})")
        if merges := [site for site, _ in cut if site.kind == TOKENS]:
            only_tokens = levels * self.are_of([TOKENS])
            dense, left = merges[-1].sizes[0], self.scales(only_tokens)[0][merges[-1].layers[0]]
            where = "1 block" if len(merges) == 1 else f"{len(merges)} blocks"
            phrases.append(f"tokens, from {dense} to {round(dense * left)}, by merging ahead of {where}")
        phrases += [
            f"the resolution, from {site.sizes[0]} to {site.sizes[level]} rows"
            for site, level in cut
            if site.kind == RESOLUTION
        ]
        return phrases
