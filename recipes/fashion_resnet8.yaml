# A dense ResNet-8 on Fashion-MNIST, from scratch.
#   prunekit fit -c fashion_resnet8.yaml --data.root path/to/the/four/idx/files
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: small_resnet
    model_args: {widths: [16, 32, 64]}
    lr: 5.0e-3
    weight_decay: 0.01
data:
  class_path: prunekit.data.IDXDataModule
  init_args:
    root: data/fashion-mnist
    val_fraction: 0.1
    batch_size: 128
trainer:
  max_epochs: 4
  devices: 1
  default_root_dir: runs/fashion_resnet8
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/fashion_resnet8, filename: dense, enable_version_counter: false}
