# Start here: makes the dense BCCD RetinaNet over twice as fast on this machine, and recovers by distillation.
#   prunekit fit -c bccd_retinanet_auto.yaml --data.root path/to/bccd
# It starts from the checkpoint that bccd_retinanet.yaml writes.
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: small_retinanet
    checkpoint: runs/bccd_retinanet/dense.ckpt
    lr: 1.0e-3
    warmup_steps: 26
data:
  class_path: prunekit.data.VOCDataModule
  init_args:
    root: data/bccd
    train_split: trainval
    val_fraction: 0.1
    augment: [hflip, vflip]
    batch_size: 4
trainer:
  max_epochs: 4
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/bccd_retinanet_auto
  callbacks:
    - class_path: prunekit.AutoPruningCallback
      init_args: {keep: 0.45, resource: latency}  # the machine must be idle while it measures
    - class_path: prunekit.DistillationCallback
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/bccd_retinanet_auto, latency: true}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/bccd_retinanet_auto, filename: pruned, enable_version_counter: false}
