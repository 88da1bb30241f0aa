"""What `doctor --self-test` trains."""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.images import generated
from mindspore_slb import FOLDER, PACKAGES
from mindspore_slb.distributed import launch

# The first epoch searches, and the second trains with the weights that it found.
_FLAGS = f"""--model resnet8 --image-size {generated.SELF_TEST_SIDE} --transforms imagenet
    --crop-scale 1,1 --warmup-epochs 0 --lr-init 0.01 --lr 0.01 --t-end-time 1"""
_WHOLE_SEARCH = "--t-schedule step --t-end-val 2"
_SWITCHES = (
    Switch("defaults"),
    Switch("pynative", "--mode-name PYNATIVE"),
    Switch("data-sink", "--data-sink", needs_accelerator=True),
    Switch("no-data-sink", "--data-sink false", needs_accelerator=True),
    Switch("calibration", shared_flags=f"{_WHOLE_SEARCH} --enable-bn-calibration"),
    Switch("boost", shared_flags=f"{_WHOLE_SEARCH} --boost-mode O1"),
    Switch("w4a8", network_flags="--quant-type W4A8 --act-quant-delay 1", precision="int8"),
)


def _weights(checkpoint: Checkpoint) -> Weights:
    launch.import_mindspore()
    from mindspore_slb.deploy import weight_loader

    arrays = weight_loader.from_stored(checkpoint).arrays
    trained = ("scores", "gamma", "beta", "end_point.weight", "end_point.bias")
    own = [name for name in arrays if not name.startswith(weight_loader.OPTIMIZER)]
    return {name: arrays[name] for name in own if name.endswith(trained)}


def run(argv: Sequence[str]) -> None:
    plain, pictures = "--data-sink false", generated.write_self_test_images
    # Boost cannot accumulate, so the reference takes one larger batch.
    plan = Plan(FOLDER, PACKAGES, _FLAGS, plain, _SWITCHES, _weights, pictures, accumulates=False)
    self_test.run(plan, argv)
