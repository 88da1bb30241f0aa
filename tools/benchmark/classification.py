"""The time of FixRes's `predict` beside timm's, from the start of the process to its end."""

from contextlib import closing
from pathlib import Path

from common import checkpoints
from common.deploy.classifier_part import ClassifierPart
from common.errors import show
from common.manifests import Manifest
from common.scratch import scratch_folder
from tools.benchmark.accuracy import REPEATS
from tools.benchmark.commands import (
    FIXRES,
    build_peer,
    build_training,
    download_backbone,
    find_python,
    list_precision_flags,
)
from tools.benchmark.programs import ROOT, Command, Program
from tools.benchmark.result import Result
from tools.benchmark.turns import summarise_ratios

_PEER = "timm"
# Each prediction runs in a folder of its own, which has links of these names.
_EXPORT = "export"
_ONE_PHOTO = "one"
_ALL_PHOTOS = "all"


def _fill(work: Path, training: Command, images: Path) -> dict[str, str]:
    """Put a trained export and the photos into `work`. Return the photos' folders by title."""
    with closing(Program(training)) as program:
        program.run_to_end()
        (program.folder / "run" / "export").rename(work / _EXPORT)
    photos = sorted(images.glob("val/*/*"))
    (work / _ALL_PHOTOS).symlink_to(images / "val")
    (work / _ONE_PHOTO).mkdir()
    (work / _ONE_PHOTO / photos[0].name).symlink_to(photos[0])
    return {"one photo": _ONE_PHOTO, f"{len(photos)} photos": _ALL_PHOTOS}


def _build_predictions(folder: str, export: Manifest) -> tuple[Command, Command]:
    """Return our command and timm's, for the same backbone at the same image size."""
    flags = [folder, "--checkpoint", _EXPORT, "--out", "answers", "--device", "cpu"]
    words = ["bash", str(ROOT / FIXRES / "run.sh"), "predict", *flags]
    ours = Command(words, "", {"PYTHON": find_python(FIXRES)})
    size = export.read_part(ClassifierPart).inference.size
    arguments = [folder, str(size), str(len(export.classes))]
    return ours, build_peer("timm_predict", *arguments, *list_precision_flags())


def _time(name: str, command: Command, work: Path) -> float:
    with closing(Program(command, links=list(work.iterdir()))) as program:
        program.run_to_end()
        seconds = round(program.seconds, 2)
    show(f"{name}: {seconds:.1f} s")
    return seconds


def compare(images: Path) -> Result:
    """Train `own-data`, and time its prediction of one validation photo and of all of them."""
    commands = {"our training": build_training(FIXRES, images, "--recipe own-data")}
    download_backbone(images)
    rows = []
    seconds: dict[str, list[float]] = {}
    with scratch_folder() as scratch:
        work = scratch / "shared"
        work.mkdir()
        folders = _fill(work, commands["our training"], images)
        export = checkpoints.open_export(work / _EXPORT).manifest
        for title, folder in folders.items():
            ours = f"`predict` on {title}"
            peers = f"{_PEER} on {title}"
            commands[ours], commands[peers] = _build_predictions(folder, export)
            for name in [ours, peers] * REPEATS:
                seconds.setdefault(name, []).append(_time(name, commands[name], work))
            row = {"work": f"`{FIXRES}`, {ours}", "peer": _PEER, "measure": "time"}
            rows.append(row | summarise_ratios(seconds[ours], seconds[peers]))
    return Result(rows, commands, seconds)
