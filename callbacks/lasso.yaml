# Adds LASSO pruning with reconstruction to half the FLOPs, before the first step.
#   prunekit fit -c recipe.yaml -c lasso.yaml
trainer:
  callbacks+:
    - class_path: prunekit.LassoPruningCallback
      init_args:
        keep: 0.5
        samples: 5000
        positions: 10
        round_to: 8
        exclude: []
