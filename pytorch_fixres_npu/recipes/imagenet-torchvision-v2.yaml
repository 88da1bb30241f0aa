# torchvision's second ResNet-50 recipe, for eight GPUs. It departs in three ways: the warm-up
# starts at zero, not at 1% of the rate; the average moves at every step, by a 32nd as much; and
# mixup, CutMix and erasing work on 8-bit pixels.
model: ResNet50
train_size: 176
image_size: 224
crop_fraction: 0.9655  # 224 of 232
epochs: 600
replicas: 8
batch_size: 128
lr: 0.03125  # 0.5 for the batch of 1,024
schedule: cosine
warmup_epochs: 5
weight_decay: 2e-5
bn_weight_decay: false
label_smoothing: 0.1
mixup: 0.2
cutmix: 1
trivial_augment: true
random_erasing: 0.1
jitter: 0
ema_decay: 0.999966
repeats: 4
max_epoch_samples: 1281024  # an epoch is as long as without repeats
eval_interval: 10
expected:
  kind: published
  metrics: {top1: 0.80858}
  tolerance: 0.003
  source: torchvision, ResNet50_Weights.IMAGENET1K_V2
  link: https://pytorch.org/vision/stable/models/generated/torchvision.models.resnet50.html
  examples: {train: 1281167, val: 50000}
  data: {classes: 9be65c467f39ace6}
