"""What `doctor --self-test` trains."""

from collections.abc import Sequence

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.distributed import accelerators
from common.images import generated
from pytorch_fixres_npu import FOLDER, PACKAGES

_SHARED_FLAGS = f"--model ResNet8 --image-size {generated.SELF_TEST_SIDE} --repeats 1 --lr 0.02"
_PLAIN = "--precision float32 --compile false --workers 1 --loader cpu"  # without any speed-up


def _list_switches(*, has_gpu: bool) -> list[Switch]:
    """Return the rows of the self-test."""
    # A GPU's crops may differ from the CPU's in the last of a pixel's 8 bits, which is as many as
    # bfloat16 has.
    precision_of_crops = "bfloat16" if has_gpu else "float32"
    loaders = [
        Switch(
            name,
            f"{_PLAIN} --loader {name}",
            precision=precision_of_crops,
            needs_accelerator=True,
            skip_reason="" if has_gpu else "it needs a GPU",
        )
        for name in ("nvjpeg", "resident")
    ]
    return [
        Switch("defaults", precision=precision_of_crops),
        Switch("float32", _PLAIN),
        Switch("bfloat16", f"{_PLAIN} --precision bfloat16"),
        Switch("float16", f"{_PLAIN} --precision float16"),
        Switch("compile", "--compile", precision=precision_of_crops),  # as a long training runs
        Switch("cache", f"{_PLAIN} --cache --cache-dir cache-files"),
        Switch("workers", f"{_PLAIN} --workers 3"),
        *loaders,
        Switch("finetune", _PLAIN, shared_flags="--stage finetune --image-size 48"),
    ]


def _read_parameters(checkpoint: Checkpoint) -> Weights:
    """Return a checkpoint's trained tensors, by which the trials are compared."""
    from pytorch_fixres_npu.deploy import weight_loader

    weights = weight_loader.from_stored(checkpoint).weights
    return {
        name: tensor.numpy()
        for name, tensor in weights.items()
        if name.endswith(("weight", "bias"))
    }


def run(argv: Sequence[str]) -> None:
    """Train briefly with each of the switches, and compare the results with a plain training's."""
    plan = Plan(
        FOLDER,
        PACKAGES,
        _SHARED_FLAGS,
        _PLAIN,
        _list_switches(has_gpu=bool(accelerators.list_gpus())),
        _read_parameters,
        generated.write_self_test_images,
    )
    self_test.run(plan, argv)
