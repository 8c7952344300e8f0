"""MobileNetV2 at batch 1, where each layer's launch counts, at 70% of its time. It fills docs/results.md."""

import argparse
from pathlib import Path

import prunekit
from benchmarks.accuracy.meters import flops, latencies_ms
from benchmarks.accuracy.pretrained import ImageNetSampleMobileNet
from benchmarks.accuracy.protocol import prepare_process
from benchmarks.pages import markdown_table, put

KEEP = 0.7
CUTS = {"Width alone": ("width",), "The default": ("width", "depth", "tokens")}
_ROUNDS = 100


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.launch_bound", description=__doc__)
    parser.add_argument("--imagenet-sample", type=Path, default=ImageNetSampleMobileNet.root, help="see the README")
    problem = ImageNetSampleMobileNet(parser.parse_args().imagenet_sample)
    nets = {label: problem.network().eval() for label in ("Dense", *CUTS)}
    batches, removed = problem.splits["train"][0].split(problem.batch_size), {"Dense": 0}
    for label, cuts in CUTS.items():
        plan = prunekit.prune(nets[label], problem.example(), keep=KEEP, resource="latency", data=batches, cuts=cuts)
        removed[label] = len(plan.edits)

    times, lines = latencies_ms(problem, list(nets.values()), _ROUNDS), []
    for (label, net), ms in zip(nets.items(), times, strict=True):
        scores, share = problem.test_figures(net), flops(problem, net) / flops(problem, nets["Dense"])
        costs = [f"{ms / times[0]:.1%}", f"{share:.1%}", str(removed[label])]
        lines.append([label, *costs, f"{scores['test']:.1f}", f"{scores['test_kl']:.2f}"])
    head = ["Cuts", "Time kept", "FLOPs kept", "Blocks removed", "Top-1", "KL from dense"]
    print(table := markdown_table(head, lines))
    put("launch_bound", table)


if __name__ == "__main__":
    prepare_process()
    main()
