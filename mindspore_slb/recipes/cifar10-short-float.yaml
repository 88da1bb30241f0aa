# ResNet-20 in float, on the first two of CIFAR-10's five training batches; sized for a CPU.
dataset: cifar10
model: resnet20
quant_type: float
image_size: 32
epochs: 10
batch_size: 64
warmup_epochs: 0.5
decay_bn: true
save_checkpoint: false
expected:
  kind: baseline
  metrics: {top1: 0.762}
  tolerance: 0.022
  source: a separate PyTorch implementation, on the first 5,000 test images
  examples: {train: 20000, val: 10000}
  data: {train: 78cc73fe98a4da3a, val: ac69f82e2ebd8a79}
