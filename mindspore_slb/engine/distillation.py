"""The loss of a search under a float teacher."""

from typing import Any

from mindspore import Tensor, nn, ops


class Distillation(nn.Cell):
    """Half the labels' loss, half the teacher's probabilities', and each stage's squared error.

    A few logits say little about an image; the stages' outputs tell every layer what to give.
    """

    def __init__(self, student: Any, teacher: Any, label_loss: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.student, self.teacher, self.label_loss = student, teacher, label_loss
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, images: Tensor, labels: Tensor) -> Any:
        ours, theirs = self.student.stages(images), self.teacher.stages(images)
        logits = self.student.classify(ours[-1])
        shares = ops.stop_gradient(ops.softmax(self.teacher.classify(theirs[-1])))
        loss = (self.label_loss(logits, labels) + self.cross_entropy(logits, shares)) / 2
        for index in range(len(ours)):
            wanted = ops.stop_gradient(theirs[index]).reshape(-1)
            variance = ops.square(wanted).mean() - ops.square(wanted.mean())
            loss += ops.square(ours[index].reshape(-1) - wanted).mean() / (variance + 1e-6)
        return loss
