"""What `doctor --self-test` trains."""

from collections.abc import Sequence
from importlib.util import find_spec

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.images import generated
from paddle_resnet import FOLDER, PACKAGES
from paddle_resnet.config import Config
from paddle_resnet.distributed import launch

# Whole pictures at their own size, so that neither loader resamples them.
_FLAGS = f"""--model ResNet8 --image-size {generated.SELF_TEST_SIDE}
    --resize-short {generated.SELF_TEST_SIDE} --crop-scale 1,1 --rand-crop-ratio 1,1
    --lr 0.002 --warmup-epochs 0"""
_AMP = "--amp --scale-loss 128 --use-dynamic-loss-scaling"


def _weights(checkpoint: Checkpoint) -> Weights:
    launch.import_paddle(Config(device="cpu"))
    from paddle_resnet.deploy import weight_loader

    weights = weight_loader.from_stored(checkpoint).weights
    return {name: values for name, values in weights.items() if name.endswith(("weight", "bias"))}


def run(argv: Sequence[str]) -> None:
    has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
    switches = [
        Switch("defaults"),
        Switch("eager", "--eager --loader plain"),
        Switch("nhwc", "--data-layout NHWC"),
        Switch("dali", "--loader dali", skip_reason="" if has_dali else "DALI is not installed"),
        Switch("amp", _AMP, precision="float16", needs_accelerator=True),
        Switch(
            "pure-fp16",
            f"{_AMP} --use-pure-fp16 --data-layout NHWC --dali-output-fp16",
            precision="float16",
            needs_accelerator=True,
        ),
        Switch("frozen", shared_flags="--freeze-backbone"),
        Switch("asp", shared_flags="--asp --prune-model"),
        Switch("qat", shared_flags="--qat", precision="int8"),
    ]
    plain = "--eager --loader plain"
    plan = Plan(
        FOLDER, PACKAGES, _FLAGS, plain, switches, _weights, generated.write_self_test_images
    )
    self_test.run(plan, argv)
