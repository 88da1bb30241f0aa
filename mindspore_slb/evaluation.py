"""Scoring a network on the validation images, each exactly once."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from mindspore import Tensor
from numpy.typing import NDArray

from common import classification, order, report, runs, settings
from common.errors import RunError
from common.image_folders import Split
from common.log import Log
from common.metrics import Tally
from mindspore_slb import APP, PACKAGES, data, loader, model, sources
from mindspore_slb.config import Config
from mindspore_slb.quant_types import Arrays
from mindspore_slb.runtime import Group


class Classifier:
    def __init__(self, config: Config, weights: Arrays) -> None:
        self.config, self.network = config, model.for_inference(config, weights)

    def logits(
        self, split: Split, group: Group, may_overflow: bool = False
    ) -> Iterator[tuple[list[int], NDArray[Any]]]:
        """This rank's share, batch by batch.

        Early hard weights `may_overflow`: BN has only seen the soft ones, which are far smaller.
        """
        size = min(self.config.batch_size, len(split))
        plan = order.evaluation_batches(len(split), size, group.rank, group.size)
        for items, pixels in loader.images(self.config, split, plan):
            # A shorter batch would be compiled anew.
            filled = np.pad(pixels, [(0, size - len(items)), (0, 0), (0, 0), (0, 0)])
            logits = self.network(Tensor(filled)).asnumpy()[: len(items)]
            if not (may_overflow or np.isfinite(logits).all()):
                raise RunError(
                    "the network's outputs are not finite. Its training has diverged (lower "
                    "--lr-max), or its search had not ended (take a later checkpoint)."
                )
            yield items, np.nan_to_num(logits).astype(np.float64).clip(-1e30, 1e30)

    def score(self, val: Split, group: Group, log: Log, may_overflow: bool = False) -> Tally:
        tally = Tally(val.labels)
        with log.progress("evaluating", len(val)):
            for items, logits in self.logits(val, group, may_overflow):
                log.advance(len(items) * group.size, tally.add(items, logits)["loss"])
        tally.table = group.sum(tally.table)
        return tally


def eval_command(config: Config, group: Group) -> None:
    started = time.perf_counter()
    config, source = sources.for_inference(config, group.say)
    config = classification.with_data_of_run(config, group, source.path, source.manifest)
    config = data.with_transforms(config)
    images = data.for_scoring(config, group, source.manifest, source.outputs)
    with runs.scoring(config, APP, group.leads) as out:
        log = Log(out / runs.LOG if out else None, active=group.leads)
        log.record("PARAMETER", settings.plain(config), line="")
        log.say(f"Evaluating {source.path} on {len(images.val)} images of {images.val.root}")
        tally = Classifier(config, source.weights).score(images.val, group, log)
        scores = tally.scores()
        result = {"top_1_accuracy": scores["top1"], "top_5_accuracy": scores["top5"]}
        line = f"result: {result} ckpt= {source.path}"
        log.record([], {f"val.{name}": value for name, value in scores.items()}, line)
        summary = runs.summarise(
            config,
            APP,
            PACKAGES,
            device=group.device,
            processes=group.size,
            warnings=group.warnings,
            sizes={"val": len(images.val)},
            metrics=scores,
            samples=len(images.val),
            seconds=time.perf_counter() - started,
            weights_sha256=source.sha256,
            trained=False,
        )
        summary |= {"quant_type": config.quant_type, "scored_from": source.path.name}
        if out:
            sections = report.classifier_sections(tally, images.val, images.classes)
            runs.write_result(out, summary, None, sections)
    log.say(runs.describe(summary))
