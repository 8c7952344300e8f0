"""Accuracy after pruning: prunekit beside Torch-Pruning. Run it with `python -m benchmarks.accuracy`."""
