"""Automatic distillation terms beside none and hand-picked ones, on validation data.

    python -m benchmarks.distillation fashion /usr/share/datasets/fashion-mnist

Every row of a case fine-tunes the same LASSO-pruned network on the same batches. Finished runs stay in `--runs`.
"""

import argparse
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2 import functional as transforms

from benchmarks.accuracy.problems import Classifier, Detector, Problem
from prunekit import Distiller, LassoPruner, Term
from prunekit.losses import CWDLoss, FeatureMSE, KLDivergence
from prunekit.surgery import apply_cut
from prunekit.tasks import ClassificationTask
from prunekit.tasks.optimization import make_optimizer, make_schedule

KEEP = 0.25
# What multiplies the automatic weights of the outputs, and of the features.
FACTORS = {
    "automatic": (1, 1),
    "outputs only": (1, 0),
    "features / 4": (1, 0.25),
    "features x 4": (1, 4),
    "outputs / 4": (0.25, 1),
    "outputs x 4": (4, 1),
}
ROWS = ["none", "hand-picked", *FACTORS]


@dataclass
class SmallFlowers(Classifier):
    """timm's pretrained ResNet-18 on flower photographs at 64 px, with random flips."""

    dense_steps: int = 280
    extra_steps: int = 140
    batch_size: int = 32
    dense_lr: float = 2e-3
    round_to: int = 8

    @cached_property
    def splits(self) -> dict[str, tuple[Tensor, Any]]:
        splits = {}
        for split in ("train", "val"):
            folder = ImageFolder(self.root / split, lambda image: transforms.pil_to_tensor(image.resize((64, 64))))
            images, labels = zip(*folder, strict=True)
            images = transforms.normalize(torch.stack(images) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
            splits[split] = images, torch.tensor(labels)
        return splits

    def _task(self, *, fresh: bool, **options: Any) -> ClassificationTask:
        weights = "timm/resnet18.a1_in1k" if fresh else None
        return ClassificationTask("timm/resnet18", 5, backbone_weights=weights, **options)

    def _batch(self, draws: Tensor) -> Any:
        images, labels = super()._batch(draws)
        return torch.where(draws[:, 1, None, None, None] > 0, images.flip(-1), images), labels


@dataclass
class Case:
    problem: type[Problem]
    calibration: dict[str, int]
    hand_picked: list[tuple[str, Callable[..., Tensor], float]]


CASES = {
    "fashion": Case(Classifier, {"samples": 1280}, [("fc", KLDivergence(tau=4), 1), ("layer3", FeatureMSE(), 5)]),
    "flowers": Case(SmallFlowers, {"samples": 1024}, [("fc", KLDivergence(tau=4), 1), ("layer4", FeatureMSE(), 5)]),
    "bccd": Case(
        Detector,
        {"samples": 40, "positions": 100},
        [("head.classification_head.cls_logits", CWDLoss(), 1), ("backbone.fpn", FeatureMSE(), 0.1)],
    ),
}


def train(problem: Problem, net: nn.Module, steps: int, seed: int, distiller: Distiller | None = None) -> nn.Module:
    options = problem.task(problem.dense_lr, steps, net).hparams
    optimizer = make_optimizer(net.parameters(), options)
    schedule = make_schedule(optimizer, options, steps)
    for batch in problem.loader(steps, seed):
        loss = distilled_loss(problem, distiller, batch) if distiller else problem.loss(net, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    net.zero_grad()
    return net


def distilled_loss(problem: Problem, distiller: Distiller, batch: Any) -> Tensor:
    with distiller.watch(batch):
        loss = problem.loss(distiller.student, batch)
    return sum(distiller.losses(loss).values(), loss)


def dense_network(problem: Problem) -> nn.Module:
    torch.manual_seed(0)
    return train(problem, problem.task(problem.dense_lr, problem.dense_steps).net, problem.dense_steps, seed=0)


def pruned(problem: Problem, case: Case, dense: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    """The pruner's analysis, from which the cut can be made again, and the refitted weights."""
    torch.manual_seed(0)
    net = copy.deepcopy(dense)
    pruner = LassoPruner(net, problem.example(), keep=KEEP, round_to=problem.round_to, **case.calibration)
    images = problem.splits["train"][0]
    pruner.prune(images[torch.randperm(len(images))].split(problem.batch_size), progress=False)
    return (pruner.analysis.graph, pruner.analysis.alive), net.state_dict()


def fine_tune(problem: Problem, case: Case, row: str, seed: int, dense: nn.Module, after_cut: Any) -> float:
    torch.manual_seed(seed)
    net, ((graph, alive), weights) = copy.deepcopy(dense).train(), after_cut
    terms = [Term(path, path, loss, weight) for path, loss, weight in case.hand_picked]
    with Distiller(net, None if row in FACTORS else terms) as distiller:
        if row in FACTORS:
            distilled_loss(problem, distiller, next(iter(problem.loader(1, seed))))
            for term, chosen in zip(distiller.terms, distiller.state_dict()["choice"]["terms"], strict=True):
                term.weight *= FACTORS[row][chosen["kind"] in ("maps", "tokens")]
        cut = graph.cut(graph.all_alive(), alive)
        apply_cut(net, cut)
        net.load_state_dict(weights)
        distiller.follow(cut)
        train(problem, net, problem.extra_steps, seed, None if row == "none" else distiller)
    return problem.score(net, "val")


def cached(path: Path, make: Callable[[], Any]) -> Any:
    if not path.is_file():
        torch.save(make(), path)
    return torch.load(path, weights_only=False)  # written just above, by this or an earlier run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", type=Path, help="the data set's folder")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], help="of the fine-tuning")
    parser.add_argument("--runs", type=Path, default=Path("runs/distillation"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    case, folder = CASES[options.case], options.runs / options.case
    folder.mkdir(parents=True, exist_ok=True)
    problem = case.problem(options.data)
    dense = cached(folder / "dense.pt", lambda: dense_network(problem))
    after_cut = cached(folder / "pruned.pt", lambda: pruned(problem, case, dense))
    print(json.dumps({"row": "dense", "val": round(problem.score(dense, "val"), 2)}), flush=True)
    for seed in options.seeds:
        for row in options.rows:
            file = folder / f"{row.replace('/', 'over')} {seed}.pt"
            score = cached(file, lambda row=row, seed=seed: fine_tune(problem, case, row, seed, dense, after_cut))
            print(json.dumps({"row": row, "seed": seed, "val": round(score, 2)}), flush=True)


if __name__ == "__main__":
    main()
