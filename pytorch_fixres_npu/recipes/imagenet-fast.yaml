# The recipe fast at ImageNet's scale, for eight devices. It has not been run, and has no figure.
# Its cache takes about 350 GB.
model: resnet50d
start_size: 128
image_size: 224
epochs: 24
eval_interval: 4
replicas: 8
batch_size: 256
optimizer: muon
lr: 0.05
momentum: 0.8
weight_decay: 0
schedule: triangle
label_smoothing: 0.1
crop_scale: [0.36, 1]
crop_fraction: 0.875
interpolation: bilinear
jitter: 0
repeats: 1
cache: true
save_interval: 0
cache_size: 256
check_augmentation: false
