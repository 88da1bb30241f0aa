# Four generated shapes at 32 px. With no command, demo-finetune follows.
dataset: sample
model: ResNet8
image_size: 32
epochs: 16
repeats: 1
replicas: 2
batch_size: 16
lr: 0.2
schedule: cosine
warmup_epochs: 1
crop_scale: 0.4,1
save_interval: 0
