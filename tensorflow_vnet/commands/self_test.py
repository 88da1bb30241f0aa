"""What `doctor --self-test` trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.checkpoints import Checkpoint
from common.cli import self_test
from common.cli.trials import Plan, Switch, Weights
from common.settings import setting
from tensorflow_vnet import FOLDER, PACKAGES
from tensorflow_vnet.distributed import device

# Without clipping, which would take the same steps from gradients of a wrong size. The scans may
# all be alike.
_FLAGS = """--input-shape 8 8 8 --downscale-blocks 1 1 --upscale-blocks 1 --base-width 8
    --train-split 0.8 --shuffle-split false --gradient-clipping none --base-lr 0.05
    --score-seen"""
_SWITCHES = (
    Switch("defaults"),
    Switch("amp", "--amp", precision="float16"),
    Switch("xla", "--xla"),
    Switch("amp-xla", "--amp --xla", precision="float16", needs_accelerator=True),
    Switch("cross-entropy", shared_flags="--loss dice_ce --gradient-clipping global_norm"),
)


@dataclass(frozen=True)
class Options(self_test.Options):
    engine: str = setting(
        "strategy", "engine to test", "self-test", choices=("strategy", "horovod")
    )

    def placement(self) -> list[str]:
        """Return the flags that say where the test's trainings run, with the engine among them."""
        return [*super().placement(), f"--engine={self.engine}"]


def _write_task(root: Path, count: int, *, are_alike: bool) -> None:
    """Write a generated task with `count` training cases below `root`.

    With `are_alike`, every case has the first scan, and the first mask shifted by a few voxels.
    """
    import nibabel
    import numpy as np

    from tensorflow_vnet.dataloading import sample

    total = count * 5 // 4  # --train-split is 0.8
    sample.write(root, cases=total, tests=0, largest=(10, 10, 10))
    if not are_alike:
        return
    files = [sorted((root / folder).iterdir()) for folder in ("imagesTr", "labelsTr")]
    scan, mask = (nibabel.Nifti1Image.from_filename(paths[0]).get_fdata() for paths in files)
    for number, (scan_file, mask_file) in enumerate(zip(*files, strict=True)):
        shifted = np.roll(mask, (number, number // 4), axis=(0, 1))
        nibabel.save(nibabel.Nifti1Image(scan.astype(np.int16), np.eye(4)), scan_file)
        nibabel.save(nibabel.Nifti1Image(shifted.astype(np.uint8), np.eye(4)), mask_file)


def _read_weights(checkpoint: Checkpoint) -> Weights:
    """Return the trained variables, whose names are network/.../NAME/.ATTRIBUTES/VARIABLE_VALUE."""
    reader = device.load().train.load_checkpoint(str(checkpoint.file(".index").with_suffix("")))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith("network/")]
    # NAME is third from the end. Batch normalisation's moving statistics are not trained.
    trained = [name for name in names if name.split("/")[-3] not in ("mean", "variance")]
    return {name: reader.get_tensor(name) for name in trained}


def run(argv: Sequence[str]) -> None:
    """Run `doctor --self-test`, which compares short trainings under each of `_SWITCHES`."""
    # The empty text is the flags for plain float32, which is this app's default.
    plan = Plan(
        FOLDER, PACKAGES, _FLAGS, "", _SWITCHES, _read_weights, _write_task, accumulates=False
    )
    self_test.run(plan, argv, Options)
