"""What `doctor --self-test` trains: a tiny network with each switch, against one without."""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.images import generated
from tensorflow_epl_resnet import FOLDER, PACKAGES
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.distributed import devices

# SGD, because Adam would take the same steps from gradients of a wrong size.
_TINY_TRAINING_FLAGS = (
    f"--model resnet8 --image-size {generated.SELF_TEST_SIDE} --optimizer sgd --lr 0.005"
)
_FLOAT32_FLAGS = "--amp false --communication-fp16 false"  # whatever the EPL_* variables say
_AMP_FLAGS = "--amp-level o1 --amp-loss-scale 128"
_SWITCHES = (
    Switch("defaults"),
    Switch("zero-v0", "--zero-level v0"),
    Switch("zero-v1", "--zero"),
    Switch("gc", "--gc"),
    Switch("amp", _AMP_FLAGS, precision="float16"),
    Switch("bfloat16", f"{_AMP_FLAGS} --amp-dtype bfloat16", precision="bfloat16"),
    Switch("split", "--split"),
    Switch("fp16-transfer", "--communication-fp16", precision="float16"),
    Switch("micro-batches", shared_flags="--pipeline-num-micro-batch 2"),
    Switch("adam", "--zero", shared_flags="--optimizer adam --lr 0.0005"),
    Switch("all", f"--zero --gc --split {_AMP_FLAGS}", precision="float16"),
)


def _read_trained_weights(checkpoint: Checkpoint) -> Weights:
    """Return the network's weights by name, without batch normalisation's statistics."""
    tf = devices.import_tensorflow()
    reader = tf.train.load_checkpoint(str(weight_loader.get_prefix(checkpoint)))
    # The optimiser's state has other prefixes, and "moving_" marks the statistics.
    return {
        name: reader.get_tensor(name)
        for name in reader.get_variable_to_shape_map()
        if name.startswith("network/") and "moving_" not in name
    }


def run(argv: Sequence[str]) -> None:
    """Run the self-test, which compares a training under each switch with a plain training.

    A `Switch` is a named set of flags under test. Its `shared_flags` go to the plain run as well.
    """
    plan = Plan(
        FOLDER,
        PACKAGES,
        _TINY_TRAINING_FLAGS,
        _FLOAT32_FLAGS,
        _SWITCHES,
        _read_trained_weights,
        generated.write_self_test_images,
    )
    self_test.run(plan, argv)
