# Adds distillation from the model as the pruner finds it, by terms that it chooses itself.
#   prunekit fit -c recipe.yaml -c auto_pruning.yaml -c auto_distillation.yaml
trainer:
  callbacks+:
    - class_path: prunekit.DistillationCallback
