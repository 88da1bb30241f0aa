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
  metrics: {top1: 0.7672}
  tolerance: 0.003  # as for the dense run
  source: NVIDIA DeepLearningExamples, PaddlePaddle/Classification/RN50v1.5, 8 x A100 in AMP with ASP
  examples: {train: 1281167, val: 50000}
