# A small ResNet from scratch, in few and cheap steps. More --epochs give more accuracy.
model: resnet10t
start_size: 40
image_size: 72
epochs: 5
min_steps: 200
eval_interval: 5
batch_size: 128
max_batch_size: 512
optimizer: muon
lr: 0.1
momentum: 0.8
weight_decay: 0
schedule: triangle
label_smoothing: 0.2
fit_temperature: true
crop_scale: [0.36, 1]
check_augmentation: true  # no flips or crops where they would destroy the labels
crop_fraction: 0.875
interpolation: bilinear
jitter: 0
repeats: 1
cache: true
save_interval: 0
cache_size: 160
