"""A ResNet-8 with the names and the epsilons of the reference's ResNet-18."""

from mindspore import nn, ops


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2)


class Block(nn.Cell):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1d = (
            conv(inputs, outputs, 3, outputs // inputs),
            nn.BatchNorm2d(outputs, 1e-4),
        )
        self.conv2, self.bn2d = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs, 1e-4)
        self.relu, self.down_sample, self.down_sample_layer = nn.ReLU(), inputs != outputs, None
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
        self.conv1, self.bn1, self.relu = conv(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()
        self.layer1 = nn.SequentialCell([Block(16, 16)])
        self.layer2 = nn.SequentialCell([Block(16, 32)])
        self.layer3 = nn.SequentialCell([Block(32, 64)])
        self.mean, self.end_point = ops.ReduceMean(), nn.Dense(64, classes)

    def construct(self, x):
        x = self.conv1(x)
        x = self.relu(self.bn1(x))
        x = self.layer1(x)
        x = self.layer2(x)
        x = self.layer3(x)
        return self.end_point(self.mean(x, (2, 3)))
