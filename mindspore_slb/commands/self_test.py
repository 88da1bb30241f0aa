"""What `doctor --self-test` trains: a tiny network, once with each of the app's switches.

The *search* is the training that chooses a level for each low-bit weight.
"""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.images import generated
from mindspore_slb import FOLDER, PACKAGES
from mindspore_slb.distributed import framework

# The first epoch searches, and the second trains with the weights that it found.
_FLAGS = f"""--model resnet8 --image-size {generated.SELF_TEST_SIDE} --transforms imagenet
    --crop-scale 1,1 --warmup-epochs 0 --lr-init 0.01 --lr 0.01 --t-end-time 1"""
_SEARCH_TO_THE_END = "--t-schedule step --t-end-val 2"
_SWITCHES = (
    Switch("defaults"),
    Switch("pynative", "--mode-name PYNATIVE"),
    Switch("data-sink", "--data-sink", needs_accelerator=True),
    Switch("no-data-sink", "--data-sink false", needs_accelerator=True),
    Switch("calibration", shared_flags=f"{_SEARCH_TO_THE_END} --enable-bn-calibration"),
    Switch("boost", shared_flags=f"{_SEARCH_TO_THE_END} --boost-mode O1"),
    Switch("w4a8", network_flags="--quant-type W4A8 --act-quant-delay 1", precision="int8"),
)
_TRAINED_PARAMETERS = ("scores", "gamma", "beta", "end_point.weight", "end_point.bias")


def run(argv: Sequence[str]) -> None:
    """Run the self-test, which compares a training under each switch with a plain training."""
    plan = Plan(
        folder=FOLDER,
        packages=PACKAGES,
        flags=_FLAGS,
        # The flags of the plain training.
        plain="--data-sink false",
        switches=_SWITCHES,
        read_weights=_read_trained_weights,
        write_data=generated.write_self_test_images,
        accumulates=False,  # Boost cannot, so one larger batch stands for several processes
    )
    self_test.run(plan, argv)


def _read_trained_weights(checkpoint: Checkpoint) -> Weights:
    """Return the parameters that gradients change, without statistics or the optimiser's state."""
    framework.import_mindspore()
    from mindspore_slb.deploy import saved_weights, weight_loader  # they import MindSpore

    arrays = weight_loader.load_folder(checkpoint).arrays
    return {
        name: values
        for name, values in arrays.items()
        if name.endswith(_TRAINED_PARAMETERS)
        and not name.startswith(saved_weights.OPTIMIZER_PREFIX)
    }
