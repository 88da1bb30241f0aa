"""The READMEs' commands: all of them parse, and those that can run here do, on little data."""

import importlib
import re
import shlex
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from common.images.generated import write_sample
from tests.contract.driver import ROOT, Command

# For Horovod, in Paddle's AMP, which needs a GPU, or with a word such as DIR for a path.
ELSEWHERE = re.compile(r"horovod|--recipe imagenet-amp| [A-Z_]{3,}( |$)")
SHORTER = {
    "paddle_resnet": "--budget 0.1 --model-arch-name ResNet18 --crop-size 64",
    "pytorch_fixres_npu": "--budget 0.1 --architecture ResNet18 --input-size 64",
    "tensorflow_epl_resnet": "--budget 0.1 --depth 18 --image-size 64",
    "mindspore_slb": "--budget 0 --train-image-size 32",
    "tensorflow_vnet": "--budget 0.002",
}


def commands_on(page, app):
    """Yield each line of that app, and its words after run.sh. A page names the app by `cd`."""
    folder, text = (ROOT / page).parent.name, (ROOT / page).read_text(encoding="utf-8")
    for block in re.findall(r"```bash\n(.*?)```", text, re.DOTALL):
        for line in re.split(r"\n| && ", re.sub(r" +#.*|\\\n", "", block)):
            folder = Path(line[3:]).name if line.startswith("cd ") else folder
            _, is_ours, rest = line.partition("bash run.sh")
            if is_ours and folder == app:
                yield line, shlex.split(rest)


def commands_of(app):
    return [*commands_on("README.md", app), *commands_on(f"{app}/README.md", app)]


def read(app, words):
    arguments = importlib.import_module(f"{app}.arguments")
    if words[:1] == ["inference"]:
        return "inference", importlib.import_module(f"{app}.commands.inference_config").read(
            words[1:]
        )
    is_script = words and words[0].endswith(".py")
    return (arguments.read(words[1:], words[0]) if is_script else arguments.read(words))[:2]


def write_photos(home):
    write_sample(home / "all", train=6, val=2)
    shutil.copytree(home / "all/train", home / "photos")
    shutil.copytree(home / "all/val/ring", home / "new-photos")


def write_scans(home):
    from tensorflow_vnet.dataloading import sample
    from tests.tensorflow_vnet.dicom_files import write_clinic

    sample.write(home / "all", cases=10, tests=2, largest=(14, 16, 12))
    shutil.copytree(home / "all/imagesTs", home / "new-scans")
    shutil.copytree(write_clinic(home / "clinic") / "scan 1", home / "dicom-folder")
    shutil.copytree(home / "all", home / "Task09_Spleen")
    for name, source in {
        "scans": "imagesTr",
        "masks": "labelsTr",
        "their-masks": "labelsTr",
    }.items():
        (home / name).mkdir()
        for number, file in enumerate(sorted((home / "all" / source).iterdir())):
            shutil.copy(file, home / name / f"patient{number}.nii.gz")


def shortened(app, words):
    command, config = read(app, words)
    if command in ("inference", "benchmark"):
        return [*words, "--benchmark-steps", 2, "--benchmark-warmup-steps", 1]
    if command != "train":
        return words
    is_planned = config.name == "auto" or (config.name == "own-data" and not config.checkpoint)
    flags = SHORTER[app] if is_planned else "--epochs 2"
    return [*words, *flags.split(), *["--data", "all"] * bool(config.dataset)]


def test_every_command_parses(driver):
    commands = commands_of(driver.app.name)
    assert len(commands) > 4
    for _, words in commands:
        assert read(driver.app.name, words)


def test_no_folder_of_the_users_has_the_name_of_a_package(driver):
    """Their data would land among the source, which goes into images and commits."""
    packages = {file.parent.name for file in (ROOT / driver.app.name).glob("*/__init__.py")}
    assert not packages & {word for _, words in commands_of(driver.app.name) for word in words}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_git_ignores_the_data_that_the_readmes_put_in_an_apps_folder(driver):
    places = {
        f"{driver.app.name}/{word}/file"
        for _, words in commands_of(driver.app.name)
        for flag, word in pairwise(words)
        if flag in ("--data", "--images", "--masks", "--predictions", "predict") and word.islower()
    }
    command = ["git", "check-ignore", *places]
    ignored = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert set(ignored.stdout.split()) == places


@pytest.mark.release
def test_the_commands_run_in_their_order(driver, real_data, tmp_path):
    app, done = driver.app.name, [[]]  # another test runs the demo
    (write_photos if driver.app.kind.score == "top1" else write_scans)(tmp_path)
    for line, words in commands_of(app):
        if words not in done and not ELSEWHERE.search(line):
            driver.started.append(Command(driver.app, shortened(app, words), tmp_path))
            driver.started[-1].finish(seconds=600)
            done.append(words)
    assert len(done) > 3
