# Four generated shapes: shows that everything works, in under a minute on a CPU.
dataset: sample
model: resnet8
image_size: 32
epochs: 8
replicas: 2
batch_size: 16
schedule: cosine
warmup_epochs: 1
crop_scale: 0.5,1
