# The published FixResNeXt-101 32x48d with transform v1, from the Instagram weights.
stage: finetune
model: IGAM_Resnext101_32x48d
image_size: 320
resize: height
transform: v1
epochs: 1
replicas: 32
batch_size: 8
lr: 1e-3
expected:
  kind: published
  metrics: {top1: 0.863}
  tolerance: 0.003
  source: Facebook Research, FixResNeXt-101 32x48d v1
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
