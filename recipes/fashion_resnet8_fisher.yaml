# Halves the FLOPs of the dense Fashion-MNIST ResNet-8 with Group Fisher, and fine-tunes it.
#   prunekit fit -c fashion_resnet8_fisher.yaml --data.root path/to/the/four/idx/files
# It starts from the checkpoint that fashion_resnet8.yaml writes.
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: small_resnet
    checkpoint: runs/fashion_resnet8/dense.ckpt
    lr: 1.0e-2
    weight_decay: 0.01
data:
  class_path: prunekit.data.IDXDataModule
  init_args:
    root: data/fashion-mnist
    val_fraction: 0.1
    batch_size: 128
trainer:
  max_epochs: 2
  devices: 1
  default_root_dir: runs/fashion_resnet8_fisher
  callbacks:
    - class_path: prunekit.GroupFisherPruningCallback
      init_args: {keep: 0.5, normalize: flops, round_to: 4}
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/fashion_resnet8_fisher}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/fashion_resnet8_fisher, filename: pruned, enable_version_counter: false}
