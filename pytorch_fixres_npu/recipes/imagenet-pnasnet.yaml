# The published FixPNASNet-5 at 480 px.
stage: finetune
model: PNASNet
image_size: 480
resize: height
transform: v1
epochs: 1
replicas: 8
batch_size: 64
lr: 1e-4
expected:
  kind: published
  metrics: {top1: 0.837}
  tolerance: 0.003
  source: Facebook Research, FixPNASNet-5
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
