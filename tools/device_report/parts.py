"""What each app's report runs."""

from typing import NamedTuple

# Of the report's ten minutes, the rest is for describing the machine and ending late parts.
TOTAL_SECONDS = 560
_PADDLE_BENCHMARK = "benchmark --recipe imagenet-amp --benchmark-warmup-steps 10"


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
    # The self-test is last: it can use all the time left, and keeps its rows if that runs out.
    "paddle_resnet": (
        Part("benchmark", 90, f"{_PADDLE_BENCHMARK} --benchmark-steps 48"),
        Part("training", 70, "train --recipe imagenette --epochs 5"),
        Part("back ends", 160, f"{_PADDLE_BENCHMARK} --benchmark-steps 24 --compare"),
        Part("self-test", 235, "doctor --self-test"),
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
