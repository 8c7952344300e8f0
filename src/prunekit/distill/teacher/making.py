"""Making a teacher, and keeping it frozen beside the student."""

import torch
from torch import nn

from prunekit.checkpoint import load_pruned
from prunekit.checkpoint.reading import refused_object
from prunekit.errors import CheckpointError, ConfigError
from prunekit.utils.files import PathLike
from prunekit.utils.model_copies import scratch_copy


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


def device_and_dtype(student: nn.Module) -> tuple[torch.device, torch.dtype]:
    weight = next((parameter for parameter in student.parameters() if parameter.is_floating_point()), None)
    if weight is None:
        raise ConfigError(f"The student ({type(student).__name__}) has no parameters to train.")
    return weight.device, weight.dtype
