"""The predict command."""

from collections.abc import Sequence
from pathlib import Path

from common.files import require_writable
from common.logging import Log
from tensorflow_vnet import resolve
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import inference, predictions, review


def predict(request: Config, places: Sequence[Path], folder: Path, log: Log) -> None:
    require_writable(folder / review.TABLE)
    config, sources = resolve.for_inference(request, log.info)
    predictions.write(
        inference.predictor(config, sources, log.info), sources[0], places, folder, log
    )
