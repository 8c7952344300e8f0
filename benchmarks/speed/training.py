"""The time of a training step under each callback, against the same step without it."""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.speed.setting import LONGEST_RUN, Setting, Training
from benchmarks.speed.turns import PausedFit, Result, compared, result, times
from prunekit import DistillationCallback, FLOPsReportCallback, GroupFisherPruningCallback, Term
from prunekit.analysis.wiring import OpLog
from prunekit.cost.timing import Spread, time_in_turns
from prunekit.losses import FeatureMSE, KLDivergence
from prunekit.utils.model_copies import scratch_copy

_TAU = 4.0


def scorer(**options: Any) -> GroupFisherPruningCallback:
    """It scores every step, and its first event is never reached."""
    return GroupFisherPruningCallback(interval=LONGEST_RUN, end_step=LONGEST_RUN, **options)


def _against(setting: Setting, ours: PausedFit, plain: Training, model: str, seconds: float) -> Result:
    with PausedFit(setting, plain, model) as theirs:
        found = times(setting, {"ours": ours, "theirs": theirs}, seconds)
    return compared(found["ours"], found["theirs"])


def scoring(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    with PausedFit(setting, Training(setting.network(model)), model, scorer()) as ours:
        return {f"scoring/{model}": _against(setting, ours, Training(setting.network(model)), model, seconds)}


def pruning_phase(setting: Setting, model: str = "resnet50") -> dict[str, Result]:
    pruner = GroupFisherPruningCallback(keep=0.5, interval=setting.interval, end_step=setting.phase_steps)
    with (
        PausedFit(setting, Training(setting.network(model)), model, pruner) as ours,
        PausedFit(setting, Training(setting.network(model)), model) as dense,
    ):
        turns = setting.phase_steps // setting.steps_per_turn
        found = time_in_turns({"dense": dense, "ours": ours}, torch.device(setting.device), rounds=turns, warmup=0)
        assert pruner.done
    # There is one phase, so its spread is that of the dense steps, which are all alike.
    step = Spread.of(found["dense"][1:])

    def over_dense(first: int) -> Result:
        share = sum(found["ours"][first:]) / sum(found["dense"][first:])
        spread = Spread(share, share * step.median / step.high, share * step.median / step.low)
        return result(spread, rounds=turns - first, seconds=[found["ours"][first:], found["dense"][first:]])

    tracing = {"note": f"tracing and rehearsal {found['ours'][0] - found['dense'][0]:.1f} s"}
    return {"phase/whole": over_dense(0) | tracing, "phase/after_tracing": over_dense(1)}


def control(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    """Both sides are alike, so the distance from 1 is the error of the method."""
    with PausedFit(setting, Training(setting.network(model)), model) as ours:
        return {"control": _against(setting, ours, Training(setting.network(model)), model, seconds)}


def after_pruning(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    module, pruner = Training(setting.network(model)), GroupFisherPruningCallback(keep=0.5, interval=1, end_step=1)
    with PausedFit(setting, module, model, pruner, FLOPsReportCallback()) as ours:
        ours()
        assert pruner.done
        return {"after/pruning": _against(setting, ours, Training(scratch_copy(module.net)), model, seconds)}


def after_pruning_small_images(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    """At 32 px Python's time is much of a step's, so the wiring check shows."""
    return {"after/pruning_32px": after_pruning(replace(setting, size=32), model, seconds)["after/pruning"]}


def wiring_check(setting: Setting, model: str = "resnet50", seconds: float = 6) -> dict[str, Result]:
    """The check's work does not depend on the tensors' sizes, so it is timed on tiny ones, where it stands out."""
    net, images = setting.network(model).to(setting.device), setting.images()[:2, :, :32, :32]
    known: set[int] = set()
    log = OpLog(net, None, known, lambda: None)

    def logged() -> None:
        with log.logging() as step:
            net(images)
        known.update(step.signatures())

    found = times(setting, {"logged": logged, "plain": lambda: net(images)}, seconds)
    with PausedFit(setting, Training(setting.network(model)), model) as fit:
        step = Spread.of(times(setting, {"step": fit}, seconds)["step"]).median
    added = [ours - theirs for ours, theirs in zip(found["logged"], found["plain"], strict=True)]
    note = f"{Spread.of(added).median * 1000:.1f} ms a step"
    return {"wiring": compared([step + more for more in added], [step] * len(added), note=note)}


def after_distillation(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    callback = DistillationCallback([Term("net", "net", KLDivergence(tau=_TAU))], stop_step=1)
    with PausedFit(setting, Training(setting.network(model)), model, callback) as ours:
        found = _against(setting, ours, Training(setting.network(model)), model, seconds)
        assert callback.teacher is None
    return {"after/distillation": found}


class DistilledByHand(Training):
    """KL on the logits and MSE on one feature map, as a user would write them."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self.teacher = copy.deepcopy(net).eval().requires_grad_(False)
        self.features: dict[nn.Module, torch.Tensor] = {}
        for network in (self.net, self.teacher):
            network.layer2.register_forward_hook(lambda layer, args, output: self.features.update({layer: output}))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        logits = self.net(batch[0])
        with torch.no_grad():
            soft = F.softmax(self.teacher(batch[0]) / _TAU, dim=1)
        kl = F.kl_div(F.log_softmax(logits / _TAU, dim=1), soft, reduction="batchmean") * _TAU**2
        mse = F.mse_loss(self.features.pop(self.net.layer2), self.features.pop(self.teacher.layer2))
        return F.cross_entropy(logits, batch[1]) + kl + mse


def distiller() -> DistillationCallback:
    logits, features = KLDivergence(tau=_TAU), FeatureMSE()
    return DistillationCallback([Term("net.fc", "net.fc", logits), Term("net.layer2", "net.layer2", features)])


def distillation(setting: Setting, model: str, seconds: float) -> dict[str, Result]:
    with PausedFit(setting, Training(setting.network(model)), model, distiller()) as ours:
        return {"distillation": _against(setting, ours, DistilledByHand(setting.network(model)), model, seconds)}
