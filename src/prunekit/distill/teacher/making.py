"""Making a teacher, and keeping it frozen beside the student."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunekit.checkpoint import load_pruned
from prunekit.checkpoint.plan import Plan
from prunekit.checkpoint.reading import refused_object
from prunekit.checkpoint.resizing import resize_to_match
from prunekit.errors import CheckpointError, ConfigError
from prunekit.surgery import resize
from prunekit.surgery.tensors import named_tensors
from prunekit.utils.files import PathLike
from prunekit.utils.model_copies import scratch_copy
from prunekit.utils.names import listing, without_compile_wrapper
from prunekit.utils.torch_compat import with_versions


def make_teacher(student: nn.Module, teacher: nn.Module | None, checkpoint: PathLike | None) -> nn.Module:
    """`teacher`, or else a copy of the student, with the checkpoint's weights if there is one, and frozen."""
    if teacher is None:
        teacher = scratch_copy(student)
    elif not set(teacher.parameters()).isdisjoint(student.parameters()):
        raise ConfigError(
            "The teacher shares parameters with the student, so it cannot be frozen. Pass a copy, keep it out of the "
            "student's attributes, or leave `teacher` out to distil from a copy of the student."
        )
    if checkpoint is not None:
        try:
            load_pruned(teacher, checkpoint)
        except CheckpointError as error:
            if not (found := refused_object(error.__cause__)):
                raise
            raise CheckpointError(
                f"{checkpoint} holds a Python object ({found}), and loading that can run any code. If you trust the "
                "file, pass teacher=load_pruned(model, path, weights_only=False) in place of teacher_checkpoint."
            ) from error
    for parameter in teacher.parameters():
        parameter.requires_grad, parameter.grad = False, None
    return teacher.eval()


def placement(student: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next((parameter for parameter in student.parameters() if parameter.is_floating_point()), None)
    if weight is None:
        raise ConfigError(f"The student ({type(student).__name__}) has no parameters to train.")
    return weight.device, weight.dtype


def load_teacher(teacher: nn.Module, weights: Mapping[str, Any], plan: Plan | None) -> None:
    """Load a saved copy of the student. With its `plan`, the numbers that parents keep about their layers follow."""
    if plan:
        by_plain_key = {without_compile_wrapper(key): value for key, value in weights.items()}
        ours = {
            key: by_plain_key[without_compile_wrapper(key)]
            for key in teacher.state_dict()
            if without_compile_wrapper(key) in by_plain_key
        }
        resize_to_match(teacher, ours, plan, source="The checkpoint's teacher")
    load_resized(teacher, weights, "layers in its teacher")


def load_resized(module: nn.Module, weights: Mapping[str, Any], what: str) -> None:
    """Load a `state_dict` that was saved from the same architecture at other widths."""
    ours = {without_compile_wrapper(key): key for key in module.state_dict()}
    theirs = {without_compile_wrapper(key): value for key, value in weights.items()}
    if unknown := sorted(ours.keys() ^ theirs.keys()):
        raise CheckpointError(
            f"The checkpoint holds other {what} than this run has: they differ in {listing(unknown)}. "
            "Resume with the model and the terms that it was saved with."
        )
    renamed = {ours[key]: value for key, value in theirs.items()}
    shapes = {
        key: renamed[key].shape
        for key, slot in named_tensors(module).items()
        if isinstance(renamed.get(key), Tensor)
        and not nn.parameter.is_lazy(slot.tensor)
        and slot.tensor.shape != renamed[key].shape
    }
    resize(module, shapes)
    module.load_state_dict(with_versions(renamed, module))
