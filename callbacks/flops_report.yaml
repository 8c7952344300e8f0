# Adds a report of speed, FLOPs, parameters and activations, dense against pruned.
#   prunekit fit -c recipe.yaml -c flops_report.yaml
trainer:
  callbacks+:
    - class_path: prunekit.FLOPsReportCallback
      init_args:
        dirpath: report
        latency: true
