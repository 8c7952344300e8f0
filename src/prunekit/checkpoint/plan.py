"""The versioned record of what pruning kept."""

import json
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from prunekit.checkpoint.keys import common_prefixes, dotted, only_fit, prefixes
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import CheckpointError
from prunekit.surgery import shrink
from prunekit.surgery.origins import origin_of
from prunekit.surgery.tensors import Slot, slots
from prunekit.utils.files import PathLike, write_text
from prunekit.utils.names import listing, plain

FORMAT = "prunekit-plan"


@dataclass
class Plan:
    """Which entries of each tensor a pruned model keeps. Applying it needs no trace and no data.

    Attributes:
        kept: `{state_dict key: {axis: kept indices in the dense tensor}}`, for the tensors that changed.
        shapes: The shapes of those tensors before pruning.
        input_shapes: The shapes of the input on which the budget was measured.
        from_dense: False if pruning started from weights that were pruned before and came without their plan.
            The indices then refer to that model.
    """

    kept: dict[str, dict[int, list[int]]] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    input_shapes: list[list[int]] = field(default_factory=list)
    from_dense: bool = True

    @classmethod
    def of(cls, model: nn.Module, input_shapes: list[list[int]] | None = None) -> "Plan":
        """Everything that has been cut from `model` so far; empty for a dense one."""
        plan = cls(input_shapes=input_shapes or [])
        for key, (module, name, tensor) in slots(model).items():
            if nn.parameter.is_lazy(tensor):
                continue
            origin = origin_of(module, name)
            plan.from_dense &= origin["base"] == origin["dense"]
            if origin["kept"]:
                plan.kept[plain(key)] = {axis: list(kept) for axis, kept in sorted(origin["kept"].items())}
                plan.shapes[plain(key)] = list(origin["base"])
        return plan

    def pruned_shape(self, key: str) -> list[int]:
        return [len(self.kept[key].get(axis, range(size))) for axis, size in enumerate(self.shapes[key])]

    def apply(self, model: nn.Module, prefix: str | None = None) -> nn.Module:
        """Shrink `model` in place. `prefix="net."` takes a module's plan to its network; it is inferred if unique."""
        places = {plain(key): (key, slot) for key, slot in slots(model).items()}
        cuts = {}
        for key, target in self._match(set(places), prefix).items():
            own_key, slot = places[target]
            if cut := self._cut_from_today(key, slot):
                cuts[own_key] = cut
        shrink(model, cuts)
        return model

    def _match(self, model_keys: set[str], prefix: str | None) -> dict[str, str]:
        keys = [key for key in self.kept if key.startswith(dotted(prefix or ""))]
        if not keys:
            if self.kept:
                raise CheckpointError(f"No key of the plan starts with {prefix!r}; it has {listing(self.kept, 3)}.")
            return {}

        def renamed(theirs: str, ours: str) -> dict[str, str]:
            return {key: ours + key.removeprefix(theirs) for key in keys}

        stripped = common_prefixes(keys) if prefix is None else [dotted(prefix)]
        added = sorted({start for key in model_keys for start in prefixes(key)} - {""}) if prefix is None else []
        for pairs in ([(stripped[0], "")], [(theirs, "") for theirs in stripped] + [("", ours) for ours in added]):
            if fits := [pair for pair in pairs if model_keys.issuperset(renamed(*pair).values())]:
                return renamed(*only_fit(fits, "The plan"))
        missing = [key for key, target in renamed(stripped[0], "").items() if target not in model_keys]
        raise CheckpointError(
            f"The plan was made for another architecture: this model has no {listing(missing)}. "
            "Build the model that was pruned, or pass the right prefix."
        )

    def _cut_from_today(self, key: str, slot: Slot) -> dict[int, list[int]]:
        origin = origin_of(slot.module, slot.name)
        if origin["base"] != self.shapes[key]:
            raise CheckpointError(
                f"The plan expects '{key}' to have shape {self.shapes[key]}, but it has {origin['base']}. "
                "Apply it to the model that it was made from, built with the same arguments."
            )
        cut = {}
        for axis, size in enumerate(origin["base"]):
            today = list(origin["kept"].get(axis, range(size)))
            wanted = list(self.kept[key].get(axis, range(size)))
            if not set(wanted) <= set(today):
                raise CheckpointError(
                    f"The plan keeps channels of '{key}' that this model has already lost. Apply it to a dense model."
                )
            if wanted != today:
                position = {index: place for place, index in enumerate(today)}
                cut[axis] = [position[index] for index in wanted]
        return cut

    def to_dict(self) -> dict[str, Any]:
        tensors = {
            key: {"shape": self.shapes[key], "kept": {str(axis): kept for axis, kept in axes.items()}}
            for key, axes in self.kept.items()
        }
        header = {"format": FORMAT, "version": VERSION}
        return {**header, "input_shapes": self.input_shapes, "from_dense": self.from_dense, "tensors": tensors}

    @classmethod
    def from_dict(cls, data: Any, source: str = "The plan") -> "Plan":
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise CheckpointError(f"{source} is not a prunekit plan. Give a file written by `plan.save`.")
        check_version(data.get("version"), VERSION, source)
        try:
            plan = cls(
                input_shapes=[list(map(operator.index, shape)) for shape in data["input_shapes"]],
                from_dense=bool(data["from_dense"]),
            )
            for key, tensor in data["tensors"].items():
                plan.shapes[key] = list(tensor["shape"])
                plan.kept[key] = {int(axis): list(kept) for axis, kept in tensor["kept"].items()}
                plan._check_indices(key)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{source} is damaged ({type(error).__name__}: {error}). Save it again.") from error
        return plan

    def _check_indices(self, key: str) -> None:
        shape = self.shapes[key]
        for axis, kept in self.kept[key].items():
            whole_numbers = all(type(number) is int for number in (*kept, *shape))
            if not (whole_numbers and kept and axis >= 0 and kept == sorted(set(kept))):
                raise ValueError(f"the indices of '{key}' must be whole numbers that rise, at least one")
            if kept[0] < 0 or kept[-1] >= shape[axis]:
                raise ValueError(f"the indices of '{key}' lie outside its shape {shape}")

    def save(self, path: PathLike) -> None:
        write_text(path, json.dumps(self.to_dict()) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise CheckpointError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is truncated or is not JSON ({error}). Save the plan again.") from error
        return cls.from_dict(data, str(path))
