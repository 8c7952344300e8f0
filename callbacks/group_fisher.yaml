# Adds Group Fisher pruning to half the FLOPs, over the first third of the run.
#   prunekit fit -c recipe.yaml -c group_fisher.yaml
trainer:
  callbacks+:
    - class_path: prunekit.GroupFisherPruningCallback
      init_args:
        keep: 0.5
        resource: flops
        interval: 10
        round_to: 8
        exclude: []
