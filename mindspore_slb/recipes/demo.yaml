# Four generated shapes: shows that a 1-bit network learns, in about a minute on a CPU.
dataset: sample
model: resnet8
quant_type: W1
transforms: cifar10
image_size: 24
epochs: 10
batch_size: 16
warmup_epochs: 0.5
t_schedule: step
t_end_time: 0.8
save_checkpoint: false
