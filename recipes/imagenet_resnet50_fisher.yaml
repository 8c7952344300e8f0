# Group Fisher halves torchvision's ResNet-50 on ImageNet. Not run to the end.
#   prunekit fit -c imagenet_resnet50_fisher.yaml --data.root path/to/imagenet
# Only a few steps on generated images are tested. The learning rate is for 256 images a step: 8 GPUs of 32.
# Both train/ and val/ need one folder a class.
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: resnet50
    weights: IMAGENET1K_V1
    optimizer: sgd
    lr: 0.1
    schedule: cosine
    warmup_steps: 25000  # Five epochs, so that the pruning happens at a low learning rate.
data:
  class_path: prunekit.data.ImageFolderDataModule
  init_args:
    root: data/imagenet
    test_split: val
    batch_size: 32
    num_workers: 8
trainer:
  max_epochs: 100
  default_root_dir: runs/imagenet_resnet50_fisher
  callbacks:
    - class_path: prunekit.GroupFisherPruningCallback
      init_args: {keep: 0.5, interval: 25, end_step: 10000}
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/imagenet_resnet50_fisher}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/imagenet_resnet50_fisher, filename: pruned, enable_version_counter: false}
