# LASSO takes a share of the channels of SSD300 on Pascal VOC. Not run to the end.
#   prunekit fit -c voc_ssd300_lasso.yaml --data.root path/to/VOCdevkit
# For half of the backbone's channels, add: --trainer.callbacks.prune_ratio 0.5 --trainer.callbacks.exclude '[net.head.*]'
# It starts from the checkpoint that voc_ssd300.yaml writes. Only a few steps on generated images are tested.
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: ssd300_vgg16
    checkpoint: runs/voc_ssd300/dense.ckpt
    metric: voc07
    optimizer: sgd
    lr: 5.0e-4
    weight_decay: 5.0e-4
    schedule: step
    warmup_steps: 500
data:
  class_path: prunekit.data.VOCDataModule
  init_args:
    root: data/VOCdevkit
    train_split: trainval  # Of every year under the root: VOC2007 and VOC2012.
    val_fraction: 0.02
    test_split: VOC2007/test
    augment: [color, zoom_out, crop, hflip]
    batch_size: 32
    num_workers: 8
trainer:
  max_epochs: 120
  check_val_every_n_epoch: 5
  default_root_dir: runs/voc_ssd300_lasso
  callbacks:
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/voc_ssd300_lasso}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/voc_ssd300_lasso, filename: pruned, enable_version_counter: false}
    # Last, so that --trainer.callbacks.NAME sets its options.
    - class_path: prunekit.LassoPruningCallback
      init_args:
        prune_ratio: 0.2
        exclude: []
        round_to: 1
