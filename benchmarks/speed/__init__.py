"""What pruning and distillation cost in time and memory, and how fast the pruned model runs."""
