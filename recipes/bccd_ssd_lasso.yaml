# LASSO takes 30% of the channels from the dense BCCD SSD, about half its FLOPs, and fine-tunes it.
#   prunekit fit -c bccd_ssd_lasso.yaml --data.root path/to/bccd
# It starts from the checkpoint that bccd_ssd.yaml writes. To prune the backbone only, exclude "net.head.*".
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: small_ssd
    checkpoint: runs/bccd_ssd/dense.ckpt
    lr: 1.0e-2
    weight_decay: 0.05
data:
  class_path: prunekit.data.VOCDataModule
  init_args:
    root: data/bccd
    train_split: trainval
    val_fraction: 0.1
    augment: [hflip, vflip]
    batch_size: 4
trainer:
  max_epochs: 3
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/bccd_ssd_lasso
  callbacks:
    - class_path: prunekit.LassoPruningCallback
      init_args:
        prune_ratio: 0.3
        positions: 100  # BCCD has only 263 images to calibrate on.
        round_to: 1
        exclude: []
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/bccd_ssd_lasso}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/bccd_ssd_lasso, filename: pruned, enable_version_counter: false}
