"""What `doctor --self-test` trains."""

from collections.abc import Sequence

from common import self_test, trials
from common.checkpoints import Stored
from common.trials import Plan, Switch, Weights
from mindspore_slb import FOLDER, PACKAGES, launch

# The search lasts for both epochs, so that the resumed one has scores to restore.
_FLAGS = f"""--net-name resnet8 --train-image-size {trials.PICTURE_SIDE} --transforms imagenet
    --rand-crop-scale 1,1 --warmup-epochs 0 --lr-init 0.01 --lr-max 0.01"""
_SWITCHES = (
    Switch("defaults"),
    Switch("pynative", "--mode-name PYNATIVE"),
    Switch("data-sink", "--data-sink", needs_accelerator=True),
    Switch("no-data-sink", "--data-sink false", needs_accelerator=True),
    Switch("step-schedule", shared="--t-schedule step --t-end-time 0.9 --t-end-val 4"),
    Switch("calibration", shared="--enable-bn-calibration"),
    Switch("boost", shared="--boost-mode O1"),
)


def _weights(checkpoint: Stored) -> Weights:
    launch.import_mindspore()
    from mindspore_slb import sources

    arrays = sources.from_stored(checkpoint).arrays
    return {
        n: a
        for n, a in arrays.items()
        if not n.startswith(sources.OPTIMIZER) and a.ndim and "moving" not in n
    }


def run(argv: Sequence[str]) -> None:
    plain, pictures = "--data-sink false", trials.write_pictures
    plan = Plan(FOLDER, PACKAGES, _FLAGS, plain, _SWITCHES, _weights, pictures, accumulates=False)
    self_test.run(plan, argv)
