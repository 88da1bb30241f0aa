"""Where the names of earlier releases are now. common/alias_hook.py reads this."""

from typing import Any, Protocol

ALIASES = {
    "checkpoints.Stored": "checkpoints.Checkpoint",
    "classification": "data.classification",
    "classification.DATA": "run.weights.DATA",
    "classification.Ranks": "aliases.Ranks",
    "classification.find_images": "data.classification.list_inputs ranks=group",
    "classification.load": "data.classification.load_images ranks=group",
    "classification.load_for_scoring": "data.classification.load_validation_images ranks=group",
    "classification.with_data_of_run": "run.weights.with_data_of_run ranks=group",
    "commands": "cli.command_line",
    "commands.reading_weights": "cli.command_line.with_weights_to_read",
    "commands.refuse": "settings.refuse",
    "commands.run_folder": "cli.command_line.output_folder",
    "commands.starts": "cli.command_line.weight_flags",
    "datasets": "data.datasets",
    "datasets.once": "data.datasets.create_once",
    "doctor": "cli.doctor",
    "image_folders": "data.image_folders",
    "images": "data.images",
    "labels": "data.labels",
    "labels.read_labels": "data.tables.read_labels",
    "log": "logging",
    "metrics.Tally": "metrics.ClassificationMetrics",
    "order": "data.order",
    "processes": "distributed.supervisor",
    "processes.Cluster": "distributed.cluster.Cluster",
    "processes.cluster": "distributed.cluster.find_cluster",
    "processes.die_with_parent": "watchdog.die_with_parent",
    "processes.free_port": "distributed.cluster.free_port",
    "processes.heartbeat": "watchdog.heartbeat",
    "processes.route_to": "distributed.cluster.route_to",
    "processes.run_as_rank": "watchdog.run_as_rank",
    "progress": "run.training_state",
    "progress.Progress": "run.training_state.TrainingState",
    "report": "run.report",
    "report.classifier_sections": "run.class_report.classification_sections tally=meter",
    "runs": "run.run_folder",
    "runs.claim": "run.run_folder.lock",
    "runs.conclusion": "run.summaries.conclusion",
    "runs.describe": "run.summaries.describe",
    "runs.program": "run.summaries.program",
    "runs.scoring": "run.run_folder.evaluation_folder leads=is_main",
    "runs.shown": "run.summaries.shown",
    "runs.summarise": "run.summaries.summarise",
    "runs.without_absolute_paths": "files.without_absolute_paths",
    "settings.find_recipe": "cli.recipes.find_recipe",
    "settings.parse_flags": "cli.flags.parse_flags",
    "settings.plain": "settings.to_dict",
    "settings.plain_value": "settings.to_json_value",
    "settings.read_recipe": "cli.recipes.read_recipe",
    "settings.read_yaml": "cli.recipes.read_yaml",
    "settings.typed": "cli.recipes.typed",
    "spawn": "distributed.spawn",
    "timing": "run.timing",
    "timing.take_turns": "run.timing.time_interleaved",
    "verdict": "run.verdict",
}


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def sum(self, values: Any) -> Any: ...
    def say(self, text: str) -> None: ...
