"""The versioned record of what pruning kept, and the entry under which checkpoints and exports hold it."""

import json
import operator
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunekit.checkpoint.keys import PrefixMatch, dotted, match_prefix
from prunekit.checkpoint.versions import VERSION, check_version
from prunekit.errors import CheckpointError
from prunekit.surgery import shrink
from prunekit.surgery.edits import check_edits, edits_of, possible_edits, set_edits
from prunekit.surgery.origins import Origin, has_rebuilt_layers, masked_origins, origins
from prunekit.surgery.parent_attributes import changed_numbers, dense_numbers_of, key_of
from prunekit.utils.files import PathLike, read_bytes, write_text
from prunekit.utils.names import listing, without_compile_wrapper

FORMAT = "prunekit-plan"
ENTRY = "prunekit"  # the key in a Lightning checkpoint, and in the metadata of an export


@dataclass
class Plan:
    """Which entries of each tensor a pruned model keeps. Applying it needs no trace and no data.

    Attributes:
        kept: `{state_dict key: {axis: kept indices in the dense tensor}}`, for the tensors that changed.
        shapes: The shapes of those tensors before pruning.
        input_shapes: The shapes of the input on which the budget was measured.
        from_dense: False if pruning started from weights that were pruned before and came without their plan,
            so that the indices refer to that model; or if layers were folded or replaced after the cut.
        attributes: The numbers that parents keep about their children and that changed, such as
            `{"blocks.0.attn.num_heads": 5}`.
        dense_attributes: Those numbers before pruning.
        edits: The removed modules, merged tokens and lower resolution: the shape of the buffer that marks each, by key.
    """

    kept: dict[str, dict[int, list[int]]] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    input_shapes: list[list[int]] = field(default_factory=list)
    from_dense: bool = True
    attributes: dict[str, int] = field(default_factory=dict)
    dense_attributes: dict[str, int] = field(default_factory=dict)
    edits: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, input_shapes: list[list[int]] | None = None) -> "Plan":
        """Everything that has been cut from `model` so far; empty for a dense one."""
        plan = cls(input_shapes=input_shapes or [])
        for own_key, origin in (origins(model) | masked_origins(model)).items():
            plan.from_dense &= origin["base"] == origin["dense"]
            if origin["kept"]:
                key = without_compile_wrapper(own_key)
                plan.kept[key] = {axis: list(kept) for axis, kept in sorted(origin["kept"].items())}
                plan.shapes[key] = list(origin["base"])
        plan.from_dense &= not has_rebuilt_layers(model)
        for own_key, (dense, today) in changed_numbers(model).items():
            key = without_compile_wrapper(own_key)
            plan.dense_attributes[key], plan.attributes[key] = dense, today
        plan.edits = {without_compile_wrapper(key): numbers for key, numbers in edits_of(model).items()}
        return plan

    @property
    def is_empty(self) -> bool:
        return not (self.kept or self.edits)

    def cuts_as(self, other: "Plan") -> bool:
        return (self.kept, self.edits) == (other.kept, other.edits)

    def pruned_shape(self, key: str) -> list[int]:
        return [len(self.kept[key].get(axis, range(size))) for axis, size in enumerate(self.shapes[key])]

    def apply(self, model: nn.Module, prefix: str | None = None) -> nn.Module:
        """Shrink `model` in place. `prefix="net."` takes a module's plan to its network; it is inferred if unique."""
        keys = [key for key in (*self.kept, *self.edits) if key.startswith(dotted(prefix or ""))]
        if not keys:
            if not self.is_empty:
                names = listing([*self.kept, *self.edits], 3)
                raise CheckpointError(f"No key of the plan starts with {prefix!r}; it has {names}.")
            return model
        known = origins(model)
        own_keys = {without_compile_wrapper(key): key for key in (*known, *possible_edits(model, self.edits))}
        match = match_prefix(keys, own_keys, "The plan", removed=prefix, added=None if prefix is None else "")
        if match.missing:
            raise CheckpointError(
                f"The plan was made for another architecture: this model has no {listing(match.missing)}. "
                "Build the model that was pruned, or pass the right prefix."
            )
        targets = {key: own_keys[match.rename(key)] for key in keys}
        edits = {targets.pop(key): self.edits[key] for key in keys if key in self.edits}
        check_edits(model, edits, "The plan")
        cuts = {own: cut for key, own in targets.items() if (cut := self.cut_from(key, known[own]))}
        shrink(model, cuts, attributes=self.attributes_for(model, match))
        set_edits(model, edits_of(model) | edits)
        return model

    def attributes_for(self, model: nn.Module, match: PrefixMatch) -> dict[str, int]:
        """The attributes that `match` takes to `model`, by its keys. Raises unless it was built with their numbers."""
        modules = {
            without_compile_wrapper(path): (path, module)
            for path, module in model.named_modules(remove_duplicate=False)
        }
        found = {}
        for key, value in self.attributes.items():
            owner, _, name = match.rename(key).rpartition(".")
            if key.startswith(match.removed) and owner in modules:
                path, module = modules[owner]
                if (dense := dense_numbers_of(module).get(name, "missing")) != self.dense_attributes[key]:
                    raise CheckpointError(
                        f"The plan expects '{key}' to be {self.dense_attributes[key]}, but it is {dense}. "
                        "Apply it to the model that it was made from, built with the same arguments."
                    )
                found[key_of(path, name)] = value
        return found

    def cut_from(self, key: str, origin: Origin) -> dict[int, list[int]]:
        """The indices of a tensor with this origin that leave what the plan keeps of `key`."""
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
                positions = {index: position for position, index in enumerate(today)}
                cut[axis] = [positions[index] for index in wanted]
        return cut

    def to_dict(self) -> dict[str, Any]:
        tensors = {
            key: {"shape": self.shapes[key], "kept": {str(axis): kept for axis, kept in axes.items()}}
            for key, axes in self.kept.items()
        }
        header = {"format": FORMAT, "version": VERSION}
        attributes = {key: {"dense": self.dense_attributes[key], "value": now} for key, now in self.attributes.items()}
        body = {"tensors": tensors, "attributes": attributes, "edits": self.edits}
        return {**header, "input_shapes": self.input_shapes, "from_dense": self.from_dense, **body}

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
            for key, number in data.get("attributes", {}).items():  # format 1 has none
                dense, value = plan.dense_attributes[key], plan.attributes[key] = number["dense"], number["value"]
                if not (type(dense) is int and type(value) is int and 0 < value <= dense):
                    raise ValueError(f"'{key}' must be a whole number from 1 to its dense value")
            plan.edits = {str(key): list(map(operator.index, each)) for key, each in data.get("edits", {}).items()}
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
            data = json.loads(read_bytes(path))
        except OSError as error:
            cause = error.strerror or "there is no such file"
            raise CheckpointError(f"Cannot read the plan {path}: {cause}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is truncated or is not JSON ({error}). Save the plan again.") from error
        return cls.from_dict(data, str(path))


def plan_entry(plan: Plan) -> dict[str, Any]:
    """What a checkpoint holds under `ENTRY`."""
    return {"version": VERSION, "plan": plan.to_dict()}


def store_plan(
    checkpoint: MutableMapping[str, Any], model: nn.Module, input_shapes: list[list[int]] | None = None
) -> None:
    """Write the model's plan into a checkpoint, unless the model is dense and no pruner has measured it.

    Several callbacks and the module itself may call this, in any order: the one that knows `input_shapes` wins.
    """
    if input_shapes or ENTRY not in checkpoint:
        plan = Plan.of(model, input_shapes)
        if plan.input_shapes or not plan.is_empty:
            checkpoint[ENTRY] = plan_entry(plan)


def stored_plan(checkpoint: Mapping[str, Any], source: str) -> Plan | None:
    entry = checkpoint.get(ENTRY)
    if entry is None:
        return None
    check_version(entry.get("version") if isinstance(entry, Mapping) else None, VERSION, source)
    return Plan.from_dict(entry.get("plan"), f"The plan in {source}")
