# The published run: ResNet-18 at 224 px for 100 epochs, each of 195 steps of 256 images.
dataset: cifar10
quant_type: W4A8
replicas: 8
batch_size: 32
decay_bn: true
enable_bn_calibration: true
expected:
  kind: published
  metrics: {top1: 0.9502}
  tolerance: 0.005
  source: Huawei, with BN calibration
  link: https://github.com/mindspore-ai/models/tree/master/official/cv/ResNet
  examples: {train: 50000, val: 10000}
  data: {val: ac69f82e2ebd8a79}
