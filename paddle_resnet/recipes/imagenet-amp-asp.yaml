# NVIDIA's 2:4 result: the imagenet-amp run, pruned and trained again in the same way.
checkpoint: runs/imagenet-amp
asp: true
prune_model: true
mask_algo: mask_1d
epochs: 90
replicas: 8
batch_size: 256
save_interval: 10
amp: true
scale_loss: 128
use_dynamic_loss_scaling: true
data_layout: NHWC
expected:
  kind: published
  metrics: {top1: 0.7672}
  tolerance: 0.003  # as for the dense run
  source: NVIDIA, 8 x A100 in AMP with ASP
  link: https://github.com/NVIDIA/DeepLearningExamples/tree/master/PaddlePaddle/Classification/RN50v1.5
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
