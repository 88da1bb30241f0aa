# The published run: the defaults, which are ResNet-18 at 224 px for 100 epochs.
dataset: cifar10
quant_type: W4A8
decay_bn: true
expected:
  metrics: {top1: 0.9493}
  tolerance: 0.005
  source: MindSpore's models, official/cv/ResNet/README.md, without BN calibration
  examples: {train: 50000, val: 10000}
