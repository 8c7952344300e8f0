# A dense SSD300-VGG-16 on Pascal VOC, from an ImageNet backbone. Not run to the end.
#   prunekit fit -c voc_ssd300.yaml --data.root path/to/VOCdevkit
# Only a few steps on generated images are tested. The learning rate is for 32 images a step.
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: ssd300_vgg16
    backbone_weights: IMAGENET1K_FEATURES
    metric: voc07
    optimizer: sgd
    lr: 1.0e-3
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
  max_epochs: 240
  check_val_every_n_epoch: 5
  default_root_dir: runs/voc_ssd300
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/voc_ssd300, filename: dense, enable_version_counter: false}
