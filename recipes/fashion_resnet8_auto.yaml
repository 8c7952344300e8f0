# Start here: halves the FLOPs of the dense Fashion-MNIST ResNet-8, and recovers by distillation.
#   prunekit fit -c fashion_resnet8_auto.yaml --data.root path/to/the/four/idx/files
# It starts from the checkpoint that fashion_resnet8.yaml writes.
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: small_resnet
    checkpoint: runs/fashion_resnet8/dense.ckpt
    lr: 3.0e-2
    warmup_steps: 84
    weight_decay: 0.02
data:
  class_path: prunekit.data.IDXDataModule
  init_args:
    root: data/fashion-mnist
    val_fraction: 0.1
    batch_size: 64
trainer:
  max_epochs: 1
  devices: 1
  default_root_dir: runs/fashion_resnet8_auto
  callbacks:
    - class_path: prunekit.AutoPruningCallback
      init_args: {keep: 0.5}
    - class_path: prunekit.DistillationCallback
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/fashion_resnet8_auto, latency: true}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/fashion_resnet8_auto, filename: pruned, enable_version_counter: false}
