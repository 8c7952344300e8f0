# A dense, narrow SSD on BCCD, from scratch: a VGG with BatchNorm at 256x192.
#   prunekit fit -c bccd_ssd.yaml --data.root path/to/bccd
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: small_ssd
    lr: 3.0e-3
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
  max_epochs: 30
  check_val_every_n_epoch: 5
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/bccd_ssd
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/bccd_ssd, filename: dense, enable_version_counter: false}
