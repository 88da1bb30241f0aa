# NVIDIA's 90 epochs of ImageNet on eight GPUs, in AMP. Fewer GPUs accumulate gradients.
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
  metrics: {top1: 0.7693}
  tolerance: 0.003  # about twice the published deviation of 0.14 points
  source: NVIDIA, 8 x A100 in AMP
  link: https://github.com/NVIDIA/DeepLearningExamples/tree/master/PaddlePaddle/Classification/RN50v1.5
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
