# Halves the FLOPs of the dense Fashion-MNIST ResNet-8 with LASSO, and recovers by self-distillation.
# These are the settings of that row in docs/accuracy.md.
#   prunekit fit -c fashion_resnet8_lasso_distilled.yaml --data.root path/to/the/four/idx/files
# It starts from the checkpoint that fashion_resnet8.yaml writes.
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: small_resnet
    checkpoint: runs/fashion_resnet8/dense.ckpt
    lr: 1.0e-2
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
  default_root_dir: runs/fashion_resnet8_lasso_distilled
  callbacks:
    - class_path: prunekit.LassoPruningCallback
      init_args: {keep: 0.5, round_to: 4}
    - class_path: prunekit.DistillationCallback
      init_args:
        terms:
          - student: net.fc
            teacher: net.fc
            loss: {class_path: prunekit.losses.KLDivergence, init_args: {tau: 4}}
          - student: net.layer3
            teacher: net.layer3
            loss: {class_path: prunekit.losses.FeatureMSE}
            weight: 5
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/fashion_resnet8_lasso_distilled}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/fashion_resnet8_lasso_distilled, filename: pruned, enable_version_counter: false}
