# Four generated shapes: shows that everything works, in under a minute on a CPU.
dataset: sample
model: ResNet8
image_shape: 3,32,32
epochs: 10
replicas: 2
batch_size: 16
lr: 0.05
warmup_epochs: 1
crop_scale: 0.5,1
save_interval: 0
show_config: false
