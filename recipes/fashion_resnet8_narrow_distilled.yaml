# Trains a ResNet-8 of half the width on Fashion-MNIST, from scratch, with the dense ResNet-8 as its teacher.
#   prunekit fit -c fashion_resnet8_narrow_distilled.yaml --data.root path/to/the/four/idx/files
# The teacher is the checkpoint that fashion_resnet8.yaml writes.
seed_everything: 0
model:
  class_path: prunekit.tasks.ClassificationTask
  init_args:
    model: small_resnet
    model_args: {widths: [8, 16, 32]}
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
  default_root_dir: runs/fashion_resnet8_narrow_distilled
  callbacks:
    - class_path: prunekit.DistillationCallback
      init_args:
        teacher:
          class_path: prunekit.tasks.ClassificationTask
          init_args: {model: small_resnet, num_classes: 10, model_args: {widths: [16, 32, 64]}}
        teacher_checkpoint: runs/fashion_resnet8/dense.ckpt
        terms:
          - name: kd
            student: net.fc
            teacher: net.fc
            loss: {class_path: prunekit.losses.KLDivergence, init_args: {tau: 2}}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/fashion_resnet8_narrow_distilled, filename: student, enable_version_counter: false}
