"""What a worker of benchmark --compare does: it measures one row of the table, on mock data.

`requested` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common.cli import timing
from tensorflow_epl_resnet import parallel, resolve
from tensorflow_epl_resnet.commands import comparison, mock
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed.process_group import BYTES_PER_MB, ProcessGroup
from tensorflow_epl_resnet.engine import strategies, timed_loops
from tensorflow_epl_resnet.parallel import buffers, shards


def measure(requested: Config, group: ProcessGroup) -> None:
    """Measure the row, and store for each figure the largest value of any worker."""
    config = resolve.resolve_comparison_row(requested, group)
    class_count = mock.count_classes(config)
    batch = next(mock.generate_batches(config, group))
    idle_mb = group.read_peak_memory_mb()

    trainer = strategies.build_trainer(config, class_count)
    loops = {"trainer": timed_loops.make_loop(trainer.step, batch)}
    if comparison.is_bare_row():
        loops["bare"] = timed_loops.make_bare_loop(config, class_count, batch)
    # The loops take turns. `settle` untimed steps before each turn would only serve a loader.
    seconds = timing.time_interleaved(loops, config, timed_loops.wait_for_device, settle=0)

    figures = comparison.RowFigures(
        step_seconds=statistics.median(seconds["trainer"]),
        bare_step_seconds=statistics.median(seconds["bare"]) if "bare" in seconds else 0.0,
        peak_mb=group.read_peak_memory_mb() - idle_mb,
        optimizer_mb=_count_megabytes(trainer.optimizer.variables),
        classifier_mb=_count_megabytes(_list_classifier_state(trainer)),
        # Those whose activations a stage holds at once, between their two passes.
        micro_batches_in_flight=trainer.step.pipeline.most_in_flight if config.stages > 1 else 1,
    )
    # Each worker fills its own row, so the sum over the workers gathers all their figures.
    figures_by_rank = np.zeros((group.size, len(figures)))
    figures_by_rank[group.rank] = figures
    largest = group.all_reduce_sum(figures_by_rank).max(axis=0)
    if group.is_main:
        comparison.write_figures(comparison.RowFigures(*largest.tolist()))


def _count_megabytes(variables: Sequence[Any]) -> float:
    """Return the memory that these float32 variables take."""
    return float(tf.float32.size * sum(buffers.count_elements(variables)) / BYTES_PER_MB)


def _list_classifier_state(trainer: parallel.Trainer) -> list[Any]:
    """Return this worker's weights of the classifier, and their state in the optimiser."""
    entries = shards.collect_entries(trainer)  # all variables, by their names in a checkpoint
    classifier = trainer.loss  # one layer holds its weights and computes the loss
    return [entry.variable for name, entry in entries.items() if f"/{classifier.name}/" in name]
