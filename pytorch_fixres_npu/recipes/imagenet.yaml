# The published ResNet-50 at 224 px, on eight devices. Fewer accumulate gradients.
model: ResNet50
image_size: 224
resize: height
epochs: 120
replicas: 8
batch_size: 64
lr: 0.02
expected:
  kind: published
  metrics: {top1: 0.770}
  tolerance: 0.003
  source: Facebook Research, ResNet-50 before fine-tuning
  link: https://github.com/facebookresearch/FixRes
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
