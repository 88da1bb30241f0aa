# The published run: ResNet-18 for 100 epochs, each of 834 steps of 1,536 images. Give --data.
dataset: imagenet2012
class_num: 1001
quant_type: W4
replicas: 8
batch_size: 192
dense_init: TruncatedNormal
decay_bn: true
schedule: linear
warmup_epochs: 2
lr_init: 0
lr: 0.8
lr_end: 0
t_start_time: 0.4
t_end_time: 0.9
t_factor: 1.12
expected:
  kind: published
  metrics: {top1: 0.6858}
  tolerance: 0.005
  source: Huawei, without BN calibration
  link: https://github.com/mindspore-ai/models/tree/master/official/cv/ResNet
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
