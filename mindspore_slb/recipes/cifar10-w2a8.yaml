# The published run: ResNet-18 at 224 px for 100 epochs, each of 195 steps of 256 images.
dataset: cifar10
quant_type: W2A8
replicas: 8
batch_size: 32
decay_bn: true
expected:
  kind: published
  metrics: {top1: 0.9463}
  tolerance: 0.005
  source: Huawei, without BN calibration
  link: https://github.com/mindspore-ai/models/tree/master/official/cv/ResNet
  examples: {train: 50000, val: 10000}
  data: {val: ac69f82e2ebd8a79}
