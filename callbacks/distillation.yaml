# Distils by terms of your own: here a classifier's logits, from a frozen copy of the model before any pruning.
#   prunekit fit -c recipe.yaml -c group_fisher.yaml -c distillation.yaml
# `net` is the network of the ready tasks. For a detector, see the terms of bccd_retinanet_fisher_fgd.yaml.
trainer:
  callbacks+:
    - class_path: prunekit.DistillationCallback
      init_args:
        terms:
          - name: kd
            student: net
            teacher: net
            loss: {class_path: prunekit.losses.KLDivergence, init_args: {tau: 4}}
            weight: 1.0
        stop_epoch: null
        detach_epoch: null
