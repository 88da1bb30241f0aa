"""The doctor's check of a data set: it reads every file, and says what a training would do."""

from collections.abc import Sequence
from dataclasses import replace
from shlex import quote

from common.data.seen import Seen
from common.errors import UsageError, show
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, hold_out, layouts, spellings
from tensorflow_vnet.dataloading.auto import intensities, planning, survey
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.distributed.device import Gpu
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import profiles, reading
from tensorflow_vnet.imaging.files.volumes import BadFileError


def _read_test_shapes(task: Task, problems: list[str]) -> dict[str, tuple[int, ...]]:
    """Return each test scan's shape by its name. A bad file is added to `problems` instead."""

    def read_shape(case: Case) -> tuple[int, ...]:
        return reading.read_scan(case.source, task.modalities, task.rules).shape

    # `map_cases` takes cases. A test scan has no mask, so its own path fills that field.
    tests = [Case(path.name, path, path) for path in task.tests]
    shapes = {}
    for case, result in zip(tests, cases.map_cases(read_shape, tests), strict=True):
        if isinstance(result, BadFileError):
            problems.append(str(result))
        else:
            shapes[case.name] = result
    return shapes


def _show_split(config: Config, task: Task, problems: list[str]) -> None:
    """Print how a training would split the cases, or add to `problems` why it could not."""
    # Of a cross-validation, only the first fold is shown.
    if config.fold == "all":
        config = replace(config, fold=0)
    try:
        # An empty `Seen` stands for starting weights that have trained on nothing.
        split = hold_out.divide_for_training(config, task, Seen())
        counts = f"{len(split.train)} training and {len(split.val)} held-out cases"
        show("\n".join([*split.notes, *split.overlap.warnings(), counts]))
    except UsageError as error:
        text = f"this cannot be trained on, since {error}"
        if config.checkpoint:  # the data may be meant only for scoring those weights
            show(f"Warning: {text}")
        else:
            problems.append(text)


def _read_task(config: Config, problems: list[str]) -> Task:
    """List the task. If its names are unsettled, write a file of names, and list it by that.

    The file's check by the user is added to `problems`. A --names-file that does not exist yet says
    where to write one.
    """
    is_file_wanted = bool(config.names_file and not config.names_file.exists())
    task = layouts.read(replace(config, names_file=None) if is_file_wanted else config)
    occurrences = spellings.read_occurrences(task.cases)
    spellings.check_sides(task.labels, occurrences)
    unsettled = spellings.find_unsettled(task.labels, occurrences)
    if not (unsettled or is_file_wanted):
        return task
    labels = task.labels
    if labels.colours:
        raise UsageError("a file of names holds no colours. Keep --labels, without --names-file.")
    if not (labels or occurrences):  # the masks hold only values
        labels = discovery.find_labels(task.cases)
    lines = spellings.propose(labels, occurrences)
    path = spellings.write_proposal(lines, config.names_file or spellings.DEFAULT_FILE)
    advice = f"Check {path}, which is written now, and train with --names-file {quote(str(path))}"
    advice += " instead of --labels." if config.labels else "."
    if unsettled:
        problems.append(spellings.describe_unsettled(unsettled) + f"  {advice}")
    else:
        show(advice)
    show(f"The data is read by the names in {path}.")
    return layouts.read(replace(config, labels=None, names_file=path))


def check(config: Config, gpu: Gpu | None) -> list[str]:
    """Print what the data holds, its split and its plan for `gpu`; return its problems."""
    # List the cases, read the labels and channels from their files, and hash each case.
    problems: list[str] = []
    task = _read_task(config, problems)
    task = cases.add_digests(discovery.complete_task(task, regions=config.regions))
    counts = f"{len(task.cases)} cases and {len(task.tests)} test scans"
    show(f"{task.name}: {counts} of {', '.join(task.modalities)}, labels {task.labels}")
    for note in (*task.notes, *discovery.describe_labels(task)):
        show(note)

    measures = []
    shapes: dict[str, Sequence[int]] = {}
    # Each result is a case's measures (its shape, spacing, labels and intensities), or an error.
    results = cases.map_cases(
        lambda case: survey.measure(task, case), task.cases, show_progress=True, max_threads=2
    )
    for case, result in zip(task.cases, results, strict=True):
        if isinstance(result, BadFileError):
            problems.append(str(result))
        else:
            measures.append(result)
            shapes[case.name] = tuple(result.shape)
    shapes |= _read_test_shapes(task, problems)

    _show_split(config, task, problems)
    try:
        grid.check_fit(config, shapes)
        if measures:
            for text in discovery.check_presence(task.labels, [case.presence for case in measures]):
                show(f"Warning: {text}")
        if measures and config.uses_patches:
            task = intensities.infer_modalities(task, measures, show)
            show(planning.describe(planning.plan(config, task, measures, gpu)))
    except UsageError as error:
        problems.append(str(error))
    for note in profiles.describe_reading([case.profile for case in measures], task.modalities):
        show(note)
    return problems
