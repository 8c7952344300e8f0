"""The recommended pruner: it measures each group, chooses the widths, and refits."""
