# The published FixResNet-50 at 384 px with transform v2, from the imagenet run.
stage: finetune
checkpoint: runs/imagenet
architecture: ResNet50
input_size: 384
resize: height
transform: v2
epochs: 31
replicas: 8
batch_size: 64
learning_rate: 1e-3
expected:
  metrics: {top1: 0.791}
  tolerance: 0.003
  source: facebookresearch/FixRes, README, FixResNet-50 v2
  examples: {train: 1281167, val: 50000}
