"""What `doctor --self-test` trains."""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.images import generated
from tensorflow_epl_resnet import FOLDER, PACKAGES
from tensorflow_epl_resnet.deploy import weight_loader
from tensorflow_epl_resnet.distributed import launch

# SGD, because Adam would take the same steps from gradients of a wrong size.
_FLAGS = f"--model resnet8 --image-size {generated.SELF_TEST_SIDE} --optimizer sgd --lr 0.005"
_AMP = "--amp-level o1 --amp-loss-scale 128"
_SWITCHES = (
    Switch("defaults"),
    Switch("zero-v0", "--zero-level v0"),
    Switch("zero-v1", "--zero"),
    Switch("gc", "--gc"),
    Switch("amp", _AMP, precision="float16"),
    Switch("bfloat16", f"{_AMP} --amp-dtype bfloat16", precision="bfloat16"),
    Switch("split", "--split"),
    Switch("fp16-transfer", "--communication-fp16", precision="float16"),
    Switch("micro-batches", shared_flags="--pipeline-num-micro-batch 2"),
    Switch("adam", "--zero", shared_flags="--optimizer adam --lr 0.0005"),
    Switch("all", f"--zero --gc --split {_AMP}", precision="float16"),
)


def _weights(checkpoint: Checkpoint) -> Weights:
    reader = launch.import_tensorflow().train.load_checkpoint(str(weight_loader.prefix(checkpoint)))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith("network/")]
    return {name: reader.get_tensor(name) for name in names if "moving_" not in name}


def run(argv: Sequence[str]) -> None:
    plain = "--amp false --communication-fp16 false"  # whatever the EPL_* variables say
    plan = Plan(
        FOLDER, PACKAGES, _FLAGS, plain, _SWITCHES, _weights, generated.write_self_test_images
    )
    self_test.run(plan, argv)
