# NVIDIA's ten epochs of QAT after the imagenet-amp run. No accuracy was published.
checkpoint: runs/imagenet-amp
qat: true
epochs: 10
replicas: 8
batch_size: 256
lr: 0.00005
save_interval: 10
amp: true
scale_loss: 128
use_dynamic_loss_scaling: true
data_layout: NHWC
check_augmentation: false
