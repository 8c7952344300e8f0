# Group Fisher halves torchvision's RetinaNet-R50 on COCO, with FGD from the dense model. Not run to the end.
#   prunekit fit -c coco_retinanet_r50_fisher_fgd.yaml --data.root path/to/coco
# Only a few steps on generated images are tested. The learning rate is for 16 images a step: 8 GPUs of 2.
seed_everything: 0
model:
  class_path: prunekit.tasks.DetectionTask
  init_args:
    model: retinanet_resnet50_fpn
    weights: COCO_V1
    num_classes: 90  # These weights have a slot for every id up to 90; the 80 classes find theirs by name.
    frozen_batch_norm: true
    frozen: [net.backbone.body.conv1, net.backbone.body.layer1]
    optimizer: sgd
    lr: 0.01
    schedule: step
    warmup_steps: 500
data:
  class_path: prunekit.data.COCODataModule
  init_args:
    root: data/coco
    test_split: val
    batch_size: 2
    num_workers: 4
trainer:
  max_epochs: 18  # The first third prunes; the other twelve epochs fine-tune.
  default_root_dir: runs/coco_retinanet_r50_fisher_fgd
  callbacks:
    - class_path: prunekit.GroupFisherPruningCallback
      init_args: {keep: 0.5, interval: 10}
    - class_path: prunekit.DistillationCallback
      init_args:
        terms:
          - name: fgd
            student: net.backbone.fpn
            teacher: net.backbone.fpn
            loss: {class_path: prunekit.losses.FGDLoss, init_args: {channels: 256}}
    - class_path: prunekit.FLOPsReportCallback
      init_args: {dirpath: runs/coco_retinanet_r50_fisher_fgd}
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/coco_retinanet_r50_fisher_fgd, filename: pruned, enable_version_counter: false}
