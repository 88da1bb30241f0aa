# The published FixResNet-50 at 384 px with transform v1, from the imagenet run.
stage: finetune
checkpoint: runs/imagenet
model: ResNet50
image_size: 384
resize: height
transform: v1
epochs: 56
replicas: 8
batch_size: 64
lr: 1e-3
expected:
  kind: published
  metrics: {top1: 0.790}
  tolerance: 0.003
  source: Facebook Research, FixResNet-50 v1
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
