"""A ResNet-8 with the names and the epsilons of the reference's ResNet-18."""

from mindspore import nn, ops


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2)


class Block(nn.Cell):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = conv(inputs, outputs, 3, outputs // inputs)
        self.bn1d = nn.BatchNorm2d(outputs, 1e-4)
        self.conv2 = conv(outputs, outputs, 3)
        self.bn2d = nn.BatchNorm2d(outputs, 1e-4)
        self.relu = nn.ReLU()
        self.down_sample = inputs != outputs
        self.down_sample_layer = None
        if self.down_sample:
            layers = [conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs)]
            self.down_sample_layer = nn.SequentialCell(layers)

    def construct(self, x):
        branch = self.conv1(x)
        branch = self.relu(self.bn1d(branch))
        branch = self.conv2(branch)
        if self.down_sample:
            x = self.down_sample_layer(x)
        return self.relu(self.bn2d(branch) + x)


class Network(nn.Cell):
    def __init__(self, classes):
        super().__init__()
        self.conv1 = conv(3, 16, 3)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU()
        self.layer1 = nn.SequentialCell([Block(16, 16)])
        self.layer2 = nn.SequentialCell([Block(16, 32)])
        self.layer3 = nn.SequentialCell([Block(32, 64)])
        self.mean = ops.ReduceMean()
        self.end_point = nn.Dense(64, classes)

    def construct(self, x):
        x = self.conv1(x)
        x = self.relu(self.bn1(x))
        x = self.layer1(x)
        x = self.layer2(x)
        x = self.layer3(x)
        return self.end_point(self.mean(x, (2, 3)))
