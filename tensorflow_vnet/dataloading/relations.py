"""How a task's cases are related to each other, and to what earlier weights have seen.

Keeping unrelated cases together costs almost nothing, so a guess is enough for that. Leaving a case
out of a score biases the score, so that needs proof: equal content, or an equal id.

A *record* (`Seen`) is stored with weights, and lists the cases and groups that trained them and the
cases that were held out. A *cluster* is a set of cases that are linked, directly or through others.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_matrix, csgraph

from common import watchdog
from common.data import digests
from common.data.names import fold_name
from common.data.seen import Seen
from tensorflow_vnet.dataloading import copies, groups
from tensorflow_vnet.dataloading.copies import Copies
from tensorflow_vnet.dataloading.groups import Groups
from tensorflow_vnet.dataloading.task import Case, Task, strip_case_name
from tensorflow_vnet.imaging.files import dicom, image_files

Selection = NDArray[np.bool_]  # an entry for each case
Clusters = NDArray[np.intp]  # for each case, the index of the first case of its cluster
Pair = Sequence[int]

# Where more of the scans look alike than this, a resemblance to one of them means nothing.
_MAX_LOOK_ALIKE_SHARE = 0.1


def _pair_equal_keys(keys: Sequence[str]) -> list[Pair]:
    """Pair the index of each key that is not empty with the first index of that key."""
    first_items: dict[str, int] = {}
    return [(first_items.setdefault(key, item), item) for item, key in enumerate(keys) if key]


def _cluster(count: int, pairs: Iterable[Pair]) -> Clusters:
    """Return, for each of `count` items, the first item that a chain of pairs links it to."""
    rows, columns = np.array(list(pairs), np.intp).reshape(-1, 2).T
    graph = coo_matrix((np.ones(len(rows)), (rows, columns)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    _, first_items = np.unique(components, return_index=True)
    return np.asarray(first_items[components], np.intp)


def _has_trained_on_groups(record: Seen, keys: Sequence[str]) -> Selection:
    """Return, for each group's key, whether that group has trained the record's weights.

    A key is looked up as it is spelt, and also without letter case and separators.
    """
    plain_keys = [fold_name(key) for key in keys]
    return record.has_trained_on_groups(keys) | record.has_trained_on_groups(plain_keys)


@dataclass(frozen=True)
class Relations:
    contents: Sequence[str]  # the digest of each case's files; "" if one cannot be opened
    copies: Copies
    groups: Groups
    rule: str = ""  # the user's --group-by, or that of the starting weights
    later_channels: Sequence[Sequence[str]] = ()  # by case, their digests

    @cached_property
    def _equal_content(self) -> list[Pair]:
        """The pairs of cases whose files, or whose voxels, are equal."""
        return [*_pair_equal_keys(self.contents), *_pair_equal_keys(self.copies.voxel_digests)]

    @cached_property
    def _copy_clusters(self) -> Clusters:
        """The clusters of exact and near copies."""
        return _cluster(len(self.contents), [*self._equal_content, *self.copies.near_pairs])

    @cached_property
    def _proven_clusters(self) -> Clusters:
        """The clusters of cases with equal content or an equal id."""
        return _cluster(
            len(self.contents), [*self._equal_content, *_pair_equal_keys(self.groups.ids)]
        )

    @cached_property
    def likely_clusters(self) -> Clusters:
        """The cases that stay together in a split that this app makes."""
        # Linking each case to the first of its proven cluster keeps those clusters whole.
        pairs = [*enumerate(self._proven_clusters.tolist()), *self.copies.near_pairs]
        return _cluster(len(self.contents), [*pairs, *_pair_equal_keys(self.groups.keys)])

    @cached_property
    def rule_clusters(self) -> Clusters:
        """The groups that --group-by names, and nothing else."""
        return _cluster(len(self.contents), _pair_equal_keys(self.groups.keys) if self.rule else [])

    def with_proven_relatives(self, cases: Selection) -> Selection:
        """Return the selection with every case added that is proven to be related to one in it."""
        return np.isin(self._proven_clusters, self._proven_clusters[cases])

    def with_likely_relatives(self, cases: Selection) -> Selection:
        """Return the selection with every case added that is likely to be related to one in it."""
        return np.isin(self.likely_clusters, self.likely_clusters[cases])

    def find_held_out(self, record: Seen) -> Selection:
        return record.has_held_out(self.contents)

    def find_seen(self, record: Seen) -> Selection:
        """Return the cases that have trained the record's weights, and their proven relatives."""
        is_seen = record.has_trained_on(self.contents)
        is_seen |= record.has_trained_on(self.copies.voxel_digests)
        is_seen |= _has_trained_on_groups(record, self.groups.ids)
        for item, channel_digests in enumerate(self.later_channels):
            is_seen[item] |= record.has_trained_on(channel_digests).any()
        return self.with_proven_relatives(is_seen)

    def find_look_alikes(self, record: Seen) -> Selection:
        """Return the cases whose perceptual hashes are near that of a training scan.

        Cases that those weights' run is known to have held out are not among them.
        """
        return record.resembles(self.copies.hashes) & ~self.find_held_out(record)

    def find_suspects(self, record: Seen) -> Selection:
        """Return the cases that by their names or looks may have trained the record's weights."""
        is_suspect = _has_trained_on_groups(record, self.groups.keys) & ~self.find_held_out(record)
        is_suspect |= self.find_look_alikes(record)
        return self.with_likely_relatives(is_suspect | self.find_seen(record))

    def describe(self, *, with_guesses: bool) -> list[str]:
        """Return lines for the console on the groups and the copies.

        Without `with_guesses`, they tell only of the groups that ids prove.
        """
        lines = [(self.groups if with_guesses else self.groups.without_guesses()).describe()]
        # Each cluster of copies has one original, and the other cases repeat it.
        count = len(self.contents) - len(np.unique(self._copy_clusters))
        if count and with_guesses:
            lines.append(f"Copies: {count}, each in the split of the scan that it repeats")
        return lines

    def extend_record(self, parent: Seen, trained: Selection, held_out: Selection) -> Seen:
        """Return the record of weights that start from `parent`'s and train on these cases."""
        # Only the perceptual hashes of distinct scans are recorded. One that resembles another scan
        # without being its copy would raise false alarms later.
        has_look_alike = np.isin(self._copy_clusters, self._copy_clusters[self.copies.look_alikes])
        # A hash of zeros belongs to a scan that was not hashed.
        is_distinct = trained & self.copies.hashes.any(1) & ~has_look_alike
        if is_distinct.sum() < (1 - _MAX_LOOK_ALIKE_SHARE) * trained.sum():
            is_distinct[:] = False
        keys = [*compress(self.groups.keys, trained), *compress(self.groups.ids, trained)]
        return parent.extend(
            trained=[
                *compress(self.contents, trained),
                *compress(self.copies.voxel_digests, trained),
            ],
            held_out=compress(self.contents, held_out),
            group_ids=map(fold_name, keys),
            hashes=self.copies.hashes[is_distinct],
            group_by=self.rule,
        )


def knows_training(record: Seen) -> bool:
    """Return whether a record lists any training case or group. An old export's may not."""
    return bool(len(record.trained) or len(record.groups))


def _read_patient_ids(cases: Sequence[Case], record: Seen) -> list[str]:
    """Return each case's PatientID from DICOM, or "" where it has no useful one.

    A single id for all cases may be an anonymiser's, so it counts only if the `record` knows it.
    """
    places = [case.slices[0] if case.slices else case.image for case in cases]
    ids = groups.clean_ids([dicom.read_patient_id(place) for place in places])
    if groups.count_groups(ids) > 1 or record.has_trained_on_groups(ids).any():
        return ids
    return [""] * len(cases)


def _find_groups(cases: Sequence[Case], rule: str | None, record: Seen) -> tuple[Groups, str]:
    """Return the cases' groups, and the --group-by that holds: `rule`, or else the record's."""
    inherited_rule = record.group_by
    contents = [case.digest for case in cases]
    if groups.means_no_groups(inherited_rule) and not record.has_trained_on(contents).any():
        inherited_rule = ""  # it was said of other data
    names = [strip_case_name(case.name) for case in cases]
    patient_ids = _read_patient_ids(cases, record)
    are_images = all(image_files.is_image(case.image) for case in cases)
    case_groups = groups.find_groups(
        names, patient_ids, rule, inherited_rule, are_images=are_images
    )
    return case_groups, rule or inherited_rule


def name_patients(names: Sequence[str], case_groups: Groups) -> dict[str, str]:
    """Return each case's patient by the case's name.

    A patient is named after their first case, so that no id from DICOM gets into a table.
    """
    first_cases = _cluster(len(names), _pair_equal_keys(case_groups.keys))
    return {name: names[first] for name, first in zip(names, first_cases, strict=True)}


@watchdog.suspend_timeout()
def find_patients(
    cases: Sequence[Case], rule: str | None, record: Seen | None = None
) -> dict[str, str]:
    """Return each case's patient by the case's name, without reading any voxels.

    Give all cases of the task, since a pattern in the names may not show in a part of them. `rule`
    and `record` are as for `relate`.
    """
    case_groups, _ = _find_groups(cases, rule, record or Seen())
    return name_patients([case.name for case in cases], case_groups)


@watchdog.suspend_timeout()
def relate(task: Task, rule: str | None, record: Seen) -> Relations:
    """Find the groups and the copies among a task's cases, which must have their digests.

    `rule` is the value of --group-by. `record` is that of the weights to start from or to score.
    """
    cases = task.cases
    contents = ["" if digests.UNREADABLE in case.digest else case.digest for case in cases]
    case_groups, rule = _find_groups(cases, rule, record)
    case_copies = copies.find_copies(cases, contents, only_exact=groups.means_no_groups(rule))
    later_channels = []
    is_known = record.has_trained_on(contents) | record.has_held_out(contents)
    if len(task.modalities) > 1 and knows_training(record) and not is_known.all():
        # A record knows a scan by its first channel, which this task may list in another place.
        later_channels = copies.digest_later_channels(task, contents)
    return Relations(contents, case_copies, case_groups, rule, later_channels)
