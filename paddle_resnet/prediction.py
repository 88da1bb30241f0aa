"""The predict command."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from common import metrics, order
from common.errors import UsageError
from common.files import write_text
from common.image_folders import Split, describe_others, walk_images
from common.log import Log
from paddle_resnet import data, evaluation, runtime, sources
from paddle_resnet.config import Config
from paddle_resnet.loaders import Loader
from paddle_resnet.runtime import Group

_SHOWN = 10


def _find_images(places: list[Path], log: Log) -> Split:
    files: list[str] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. Give image files or folders of them.")
        is_folder = place.is_dir()
        files += [str(place / f) for f in walk_images(place, others)] if is_folder else [str(place)]
    for note in describe_others(others):
        log.say(note)
    if not files:
        raise UsageError("predict found no images. Give image files or folders of them.")
    return Split(Path(), files, np.zeros(len(files), dtype=np.int64))


def predict(config: Config, group: Group, places: list[Path]) -> None:
    log = Log()
    images = data.readable(config, group, _find_images(places, log))
    source = sources.require(config, log.say)
    config = runtime.with_cpu_defaults(sources.adopt(config, source), group, batch_size=16)
    classes = sources.names_or_numbers(config, source)
    classify = evaluation.open_classifier(config, group, source)
    plan = order.evaluation_batches(len(images), config.batch_size, rank=0, world=1)
    predictions = []
    with log.progress("predicting", len(images)):
        for batch in Loader(config, group).batches(images, plan):
            files = [images.files[item] for item in batch.items]
            predictions += metrics.predictions(files, classify(batch.images), classes)
            log.advance(len(files))
    path = (config.out or Path()) / "predictions.jsonl"
    write_text(path, "".join(json.dumps(p, ensure_ascii=False) + "\n" for p in predictions))
    for shown in predictions[:_SHOWN]:
        log.say(f"{shown['file']}: {shown['classes'][0]} ({shown['scores'][0]:.2f})")
    log.say(f"Wrote {len(predictions)} predictions to {path}")
