# Adds the recommended pruner: one cut to half the FLOPs, with a refit, before a trained model's first step.
#   prunekit fit -c recipe.yaml -c auto_pruning.yaml -c auto_distillation.yaml
trainer:
  callbacks+:
    - class_path: prunekit.AutoPruningCallback
      init_args:
        keep: 0.5
        resource: flops
        exclude: []
