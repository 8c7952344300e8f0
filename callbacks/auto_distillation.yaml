# Adds distillation from the model as it was before any pruning, by terms that it chooses and prints.
#   prunekit fit -c recipe.yaml -c auto_pruning.yaml -c auto_distillation.yaml
trainer:
  callbacks+:
    - class_path: prunekit.DistillationCallback
