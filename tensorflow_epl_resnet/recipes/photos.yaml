# A start for your own folders of photos: ResNet-18 from scratch at 64 px, sized for a CPU.
model: resnet18
image_size: 64
epochs: 15
batch_size: 64
optimizer: sgd
lr: 0.05
schedule: cosine
warmup_epochs: 2
weight_decay: 5e-3  # not amplified by the momentum, so like an L2 term of 5e-4
crop_scale: 0.35,1
check_augmentation: true  # no flips or crops where they would destroy the labels
