# The published run: the defaults, which are ResNet-18 at 224 px for 100 epochs.
dataset: cifar10
quant_type: W4
decay_bn: true
expected:
  kind: published
  metrics: {top1: 0.9534}
  tolerance: 0.005
  source: Huawei, without BN calibration
  link: https://github.com/mindspore-ai/models/tree/master/official/cv/ResNet
  examples: {train: 50000, val: 10000}
  data: {val: ac69f82e2ebd8a79}
