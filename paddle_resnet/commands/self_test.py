"""What `doctor --self-test` trains: a tiny network, plainly and then with each switch."""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.distributed import accelerators
from common.images import generated
from paddle_resnet import FOLDER, PACKAGES
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices, extras

# Whole images at their own size, so that neither loader resamples them.
_TINY_RUN_FLAGS = f"""--model ResNet8 --image-size {generated.SELF_TEST_SIDE}
    --resize-short {generated.SELF_TEST_SIDE} --crop-scale 1,1 --rand-crop-ratio 1,1
    --lr 0.002 --warmup-epochs 0"""
_PLAIN_FLAGS = "--eager --loader plain"
_AMP_FLAGS = "--amp --scale-loss 128 --use-dynamic-loss-scaling"
_PUBLISHED_FLAGS = f"{_AMP_FLAGS} --data-layout NHWC"  # as NVIDIA trains; the back end is fused


def _read_trained_weights(checkpoint: Checkpoint) -> Weights:
    """Return a checkpoint's weights and biases, without BN's statistics or INT8's ranges."""
    # Paddle must be set up before any module that imports it.
    devices.import_paddle(Config(device="cpu"))
    from paddle_resnet.deploy import weight_loader

    weights = weight_loader.read_stored(checkpoint).weights
    return {name: values for name, values in weights.items() if name.endswith(("weight", "bias"))}


def _skip_refused_amp(switches: list[Switch]) -> list[Switch]:
    """Mark the switches with --amp as skipped, if the GPUs are too old for it."""
    if not devices.are_all_gpus_too_old_for_amp():
        return switches
    reason = "--amp needs Volta or later"
    return [
        switch._replace(skip_reason=reason) if "--amp" in switch.words else switch
        for switch in switches
    ]


def _explain_no_residual_unit() -> str:
    """Return why one of this machine's GPUs cannot run --fuse-resunit, or "" if all can."""
    for gpu in accelerators.list_gpus():
        if gpu.capability and (obstacle := devices.explain_no_residual_unit(gpu.capability)):
            return f"it {obstacle}"
    return ""


def run(argv: Sequence[str]) -> None:
    """Check that each switch trains the same weights as the plain run, within its precision.

    A `Switch` is a named set of flags under test. Its `shared_flags` go to the plain run as well.
    """
    dali_skip_reason = "" if extras.is_dali_installed() else "DALI is not installed"
    switches = [
        Switch("defaults"),
        Switch("eager", _PLAIN_FLAGS),
        Switch("nhwc", "--data-layout NHWC"),
        Switch("dali", "--loader dali", skip_reason=dali_skip_reason),
        Switch("amp", _AMP_FLAGS, precision="float16", needs_accelerator=True),
        Switch("amp-nhwc", _PUBLISHED_FLAGS, precision="float16", needs_accelerator=True),
        Switch(
            "fuse-resunit",
            f"{_PUBLISHED_FLAGS} --fuse-resunit",
            precision="float16",
            needs_accelerator=True,
            skip_reason=_explain_no_residual_unit(),
        ),
        Switch(
            "pure-fp16",
            f"{_AMP_FLAGS} --use-pure-fp16 --data-layout NHWC --dali-output-fp16",
            precision="float16",
            needs_accelerator=True,
        ),
        Switch("frozen", shared_flags="--freeze-backbone"),
        Switch("asp", shared_flags="--asp --prune-model"),
        Switch("qat", shared_flags="--qat", precision="int8"),
        Switch(
            "cinn",
            f"{_PUBLISHED_FLAGS} --backend cinn",
            precision="float16",
            needs_accelerator=True,
        ),
    ]
    plan = Plan(
        FOLDER,
        PACKAGES,
        _TINY_RUN_FLAGS,
        _PLAIN_FLAGS,
        _skip_refused_amp(switches),
        _read_trained_weights,
        generated.write_self_test_images,
    )
    self_test.run(plan, argv)
