# The published FixResNet-50 CutMix with transform v2. Give clovaai/CutMix-PyTorch's ResNet-50 as
# --checkpoint, or save it under the name below.
stage: finetune
checkpoint: ResNet50_CutMix.pth
model: ResNet50
image_size: 320
resize: height
transform: v2
epochs: 11
replicas: 8
batch_size: 64
lr: 1e-3
expected:
  kind: published
  metrics: {top1: 0.798}
  tolerance: 0.003
  source: Facebook Research, FixResNet-50 CutMix v2
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
