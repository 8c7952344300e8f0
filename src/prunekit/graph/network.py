"""Which part of a recorded training step is the network, as opposed to a teacher, a loss network or a second view."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from prunekit.program import Program, Result, Step, Weight
from prunekit.utils.nested import addressed, map_nested
from prunekit.utils.ops import op_name


def network_of(program: Program) -> tuple[Program, set[str]]:
    """The steps that lead up to the last layers that learn, and the keys of the weights that only other steps use."""
    steps = program.steps
    needs: list[set[int]] = []
    for index, step in enumerate(steps):
        needs.append({index}.union(*(needs[result.step] for result in _results(step))))
        if not isinstance(step.target, str) and op_name(step.target) == "setitem" and isinstance(step.args[0], Result):
            needs[step.args[0].step] |= needs[index]
    learning = [index for index, step in enumerate(steps) if step.learns]
    if not learning:
        return program, set()
    last = [index for index in learning if not any(index in needs[other] for other in learning if other != index)]
    signatures: list[int] = []
    for step in steps:
        signatures.append(_signature(step, signatures))
    distinct = {signatures[index]: index for index in reversed(last)}.values()
    kept = sorted(set().union(*(needs[index] for index in distinct)))
    new_index = {old: new for new, old in enumerate(kept)}

    def renumbered(step: Step) -> Step:
        arguments = map_nested(lambda at: Result(new_index[at.step], at.address), (step.args, step.kwargs), Result)
        return Step(step.target, *arguments)

    network = [steps[index] for index in kept]
    return Program(tuple(map(renumbered, network))), _weights(steps) - _weights(network)


def _results(step: Step) -> list[Result]:
    return [result for _, result in addressed((step.args, step.kwargs), Result)]


def _weights(steps: Iterable[Step]) -> set[str]:
    return {key for step in steps for key in step.weights}


def _signature(step: Step, earlier: list[int]) -> int:
    """Equal for two steps that do the same to different images."""

    def describe(value: Any) -> Any:
        if isinstance(value, Result):
            return earlier[value.step], value.address
        return value.ndim if isinstance(value, Tensor) else value

    arguments = addressed((step.args, step.kwargs), (Tensor, Result, Weight))
    return hash((step.target, *((at, describe(value)) for at, value in arguments)))
