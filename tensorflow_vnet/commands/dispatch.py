"""Running a command in the process group. Importing this imports TensorFlow."""

from dataclasses import replace
from pathlib import Path

from tensorflow_vnet import resolve
from tensorflow_vnet.commands import (
    benchmark,
    cross_validate,
    evaluate,
    export,
    predict,
    score_masks,
    train,
)
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import layouts, task
from tensorflow_vnet.deploy import predictions
from tensorflow_vnet.distributed import process_group
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine import evaluation


def run(
    command: str, config: Config, files: list[Path], notes: list[str], script: str | None
) -> None:
    """Join the process group, print the `notes`, and run a command.

    `files` are the scans to predict. `script` is "main.py" or "export.py" if the user started one
    of these scripts, which behave as those of the reference, NVIDIA's V-Net.
    """
    # An export runs on the CPU, so that no GPU's rounding enters its check.
    placement = replace(config, device="cpu") if command == "export" else config
    with process_group.init(placement) as group:
        for note in notes:
            group.info(note)
        _run_on_every_rank(command, config, group, script)
        if group.is_main:
            _run_on_main_rank(command, config, group, files, script)


def _run_on_every_rank(
    command: str, config: Config, group: ProcessGroup, script: str | None
) -> None:
    """Run the part of a command that all ranks share: training, evaluation or a benchmark."""
    if command == "train" and config.fold == "all":
        cross_validate.cross_validate(config, group)
    elif command == "train":
        train.train(config, group)
    # --predictions names finished masks, which are scored in place of a network.
    elif command == "eval" and config.predictions:
        score_masks.score_masks(config, group)
    elif command == "eval":
        evaluate.evaluate(config, group)
    elif command == "benchmark" and script:
        benchmark.run_as_reference(config, group)
    elif command == "benchmark":
        benchmark.run(config, group)


def _run_on_main_rank(
    command: str, config: Config, group: ProcessGroup, files: list[Path], script: str | None
) -> None:
    """Run the part of a command that one process does alone: an export or a prediction."""
    if command == "export" and script and not config.out:
        export.export(config, Path("saved_model").absolute())  # where the reference writes it
    elif command == "export":
        export.export(config)
    elif command == "predict" and script:
        _predict_test_scans(config, group, after_training=False)
    elif command == "predict":
        folder = config.out or Path(predictions.FOLDER).absolute()
        predict.predict(config, files, folder, group.open_log())
    elif command == "train" and config.exec_mode == "train_and_predict":
        _predict_test_scans(config, group, after_training=True)


def _predict_test_scans(config: Config, group: ProcessGroup, *, after_training: bool) -> None:
    """Segment the task's test scans into the model's folder, as the reference's main.py does.

    With `after_training`, the weights are those that this command has just trained.
    """
    model_folder = config.out or config.checkpoint
    assert model_folder
    log = group.open_log(config.report_file)
    if after_training:
        config = replace(config, checkpoint=model_folder)
    else:
        evaluation.log_settings(log, config)
    scans = task.require_tests(layouts.read(resolve.locate_dataset(config)))
    predict.predict(config, scans, model_folder / predictions.FOLDER, log)
