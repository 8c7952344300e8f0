"""Accuracy and speed of pruned text models: a sentiment classifier and a causal language model."""
