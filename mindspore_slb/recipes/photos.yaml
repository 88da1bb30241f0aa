# A start for your own folders of photos: a 4-bit ResNet-20 from scratch, sized for a CPU.
model: resnet20
quant_type: W4
image_size: 48
crop_scale: 0.35,1
check_augmentation: true  # no flips or crops where they would destroy the labels
epochs: 20
warmup_epochs: 1
t_schedule: step
t_end_time: 0.9
save_checkpoint: false
