"""What each app's report runs."""

from typing import NamedTuple

# Of the report's ten minutes, the rest is for describing the machine and ending late parts.
TOTAL_SECONDS = 560


class Part(NamedTuple):
    name: str
    seconds: float  # its time limit, to which it adds what the parts before it have left over
    command: str  # the words after run.sh, without the device, the data and the output


# Each app's seconds add up to at most TOTAL_SECONDS.
PARTS = {
    "pytorch_fixres_npu": (
        Part("self-test", 350, "doctor --self-test"),
        Part("benchmark", 150, "benchmark --model resnet50 --batch-size 256 --benchmark-steps 180"),
        Part("training", 60, "train --recipe fast"),
    ),
    "paddle_resnet": (
        Part("self-test", 300, "doctor --self-test"),
        Part("benchmark", 170, "benchmark --recipe imagenet-amp"),
        Part("training", 90, "train --recipe imagenette --epochs 5"),
    ),
    "tensorflow_vnet": (
        Part("self-test", 320, "doctor --self-test"),
        Part("benchmark", 100, "benchmark"),
        Part("training", 140, "train --recipe fast --epochs 4"),
    ),
    "mindspore_slb": (
        Part("self-test", 340, "doctor --self-test"),
        Part("benchmark", 100, "benchmark --benchmark-steps 60"),
        Part("training", 120, "train --recipe photos --epochs 5"),
    ),
    "tensorflow_epl_resnet": (
        Part("self-test", 340, "doctor --self-test"),
        Part("benchmark", 120, "benchmark --benchmark-steps 60"),
        Part("training", 100, "train --recipe photos --epochs 5"),
    ),
}
