"""Following a pruner's cuts: in the teacher's features, and in connectors and trainable losses."""
