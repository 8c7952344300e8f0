# A dense RetinaNet on BCCD: pretrained ResNet-18, a 96-channel FPN, 320x240.
#   prunekit fit -c bccd_retinanet.yaml --data.root path/to/bccd
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: small_retinanet
    backbone_weights: timm/resnet18.a1_in1k
    lr: 1.0e-3
data:
  class_path: prunekit.data.VOCDataModule
  init_args:
    root: data/bccd
    train_split: trainval
    val_fraction: 0.1
    augment: [hflip, vflip]
    batch_size: 4
trainer:
  max_epochs: 8
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  default_root_dir: runs/bccd_retinanet
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/bccd_retinanet, filename: dense, enable_version_counter: false}
