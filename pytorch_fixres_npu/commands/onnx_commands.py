"""eval and predict on an export's ONNX files, which run in onnxruntime."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from common.deploy import int8_commands, predict
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.deploy import prediction_table

# Flags that an INT8 export has no use for.
_FRAMEWORK_GROUPS = ("network", "processes", "by_hand", "sweep", "log")


def predict_images(
    config: Config, places: Sequence[Path], classify: Callable[..., list[dict[str, Any]]]
) -> None:
    """Let `classify` write the predictions for the images in `places`, and add them as a table."""
    prediction_table.check_place(config.out)
    predictions = classify(config, places, heat_maps=config.heat_maps)
    prediction_table.write(config.out, predictions)


def run_in_int8(command: str, config: Config, files: Sequence[Path]) -> None:
    """Run eval or predict on the INT8 file. `files` are the images to predict."""
    file = int8_commands.open_file(APP, config, _FRAMEWORK_GROUPS)
    if command == "predict":
        predict_images(config, files, predict.predict)
        return
    from pytorch_fixres_npu.commands import int8_evaluate  # it imports torch, which takes seconds

    int8_evaluate.evaluate(config, file)
