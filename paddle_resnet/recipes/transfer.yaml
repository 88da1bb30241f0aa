# Your own photos, one folder per class: a new classifier on a frozen ImageNet ResNet-50.
# With thousands of photos and a GPU, train every layer: --freeze-backbone false --lr 0.005
pretrained: timm/resnet50.a1_in1k
freeze_backbone: true
image_shape: 3,224,224
epochs: 4
batch_size: 16
lr: 0.1
warmup_epochs: 0
momentum: 0.9
print_interval: 2
save_interval: 0
