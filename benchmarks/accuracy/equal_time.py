"""A budget in time beside one in FLOPs that takes as long: ResNet-18, no fine-tuning. It fills docs/results.md."""

import argparse
from pathlib import Path

import prunekit
from benchmarks.accuracy.meters import flops, latencies_ms
from benchmarks.accuracy.pretrained import ImageNetSample
from benchmarks.accuracy.protocol import prepare_process
from benchmarks.accuracy.store import Store
from benchmarks.accuracy.training import Method, Run
from benchmarks.pages import markdown_table, put

BUDGETS = (0.7, 0.5)
_ROUNDS = 40


def compared(store: Store, keep: float) -> list[list[str]]:
    problem = store.problem
    run = Run(Method("auto"), keep, problem.dense_lr, seed=0)
    dense, by_time = (store.networks(store.dense_run(0))["net"] for _ in range(2))
    by_flops = store.networks(run)["net"]
    dense_ms, ms = latencies_ms(problem, [dense, by_flops], _ROUNDS)
    share, latency = round(ms / dense_ms, 3), prunekit.Latency(batch_size=problem.timing_batch)
    batches = problem.splits["train"][0].split(problem.batch_size)
    prunekit.prune(by_time.eval(), problem.example(), keep=share, resource=latency, data=batches)

    dense_ms, *times = latencies_ms(problem, [dense, by_flops, by_time], _ROUNDS)
    rows = [(f"{keep:.0%} of the FLOPs", by_flops, store.tested(run))]
    rows.append((f"{share:.1%} of the time", by_time, problem.test_figures(by_time)))
    return [
        [
            label,
            f"{ms / dense_ms:.1%}",
            f"{flops(problem, net) / flops(problem, dense):.1%}",
            f"{scores['test']:.1f}",
            f"{scores['test_kl']:.2f}",
        ]
        for (label, net, scores), ms in zip(rows, times, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.equal_time", description=__doc__)
    parser.add_argument("--imagenet-sample", type=Path, default=ImageNetSample.root, help="see benchmarks/README.md")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="the accuracy benchmark's")
    options = parser.parse_args()
    store = Store(ImageNetSample(options.imagenet_sample), options.runs)
    lines = [line for keep in BUDGETS for line in compared(store, keep)]
    print(table := markdown_table(["Budget", "Time kept", "FLOPs kept", "Top-1", "KL from dense"], lines))
    put("equal_time", table)


if __name__ == "__main__":
    prepare_process()
    main()
