# The published FixResNeXt-101 32x48d with transform v2, from the Instagram weights.
stage: finetune
model: IGAM_Resnext101_32x48d
image_size: 320
resize: height
transform: v2
epochs: 11
replicas: 32
batch_size: 8
lr: 1e-4
expected:
  kind: published
  metrics: {top1: 0.864}
  tolerance: 0.003
  source: Facebook Research, FixResNeXt-101 32x48d v2
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
