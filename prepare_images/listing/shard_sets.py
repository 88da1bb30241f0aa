"""Listing a data set whose images lie in shards.

A *shard* is a tar or Parquet file of many images. A `PackedImage` has its place in the shard
(`member`), the path of the file that was packed (`original`, or ""), and its `label`, which is a
class's name or number. The *scored* split is the one that is evaluated on.
"""

import itertools
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.data.names import NameIndex
from common.data.threads import create_progress_bar
from common.errors import UsageError
from common.images.class_lists import ClassList, one_class_error, several_labels_error
from common.images.index import request
from common.images.reading.contents import Extent
from prepare_images.entries import Entry, Listing
from prepare_images.options import Options
from prepare_images.shards import series
from prepare_images.shards.packed import PackedImage
from prepare_images.tables import label_cells

# Labels are captions if there are more different ones than both of these allow.
_FEWEST_CAPTIONS = 20
_SHARE_OF_CAPTIONS = 0.9  # of the images
_SAME_SET = 0.9  # the share of names that two folders of shards have in common
_CHARACTERS_SHOWN = 60  # of a caption
_CLASSES_SHOWN = 3


class _Split:
    """The images in one split's shards, by the names that the index gives them."""

    def __init__(self, options: Options, shards: Sequence[str]) -> None:
        """Read the `shards`, and sort their images into those with a label and those without."""
        self._options = options
        self.stated_classes: list[str] = []
        self.labelled: dict[str, PackedImage] = {}
        self.unlabelled: dict[str, PackedImage] = {}
        for shard in create_progress_bar("listing", shards):
            images, classes = series.read_shard(options.data / shard, options.label_column)
            if not self.stated_classes:
                self.stated_classes = list(classes)
            names = {str(number): name for number, name in enumerate(classes)}
            for image in images:
                file = f"{shard}/{image.member.name}"
                if image.label is None:
                    self.unlabelled[file] = image
                else:
                    self.labelled[file] = image._replace(label=names.get(image.label, image.label))
        self._labels = [str(image.label) for image in self.labelled.values()]
        self._folder_of_number = self._find_folder_names()
        self._require_one_copy()

    def _require_one_copy(self) -> None:
        """Refuse two folders of shards that hold the same images, which would count twice."""
        by_folder: dict[Path, set[object]] = {}
        for image in self.labelled.values():
            if image.original:
                folder = image.member.shard.parent
                by_folder.setdefault(folder, set()).add((image.original, image.label))
        for (first, images), (second, others) in itertools.pairwise(by_folder.items()):
            if len(images & others) > _SAME_SET * len(images | others):
                raise UsageError(
                    f"{first} and {second} hold images of the same names and labels, as one set at "
                    "two sizes does. Give --data one of them."
                )

    def _find_folder_names(self) -> dict[str, str]:
        """Return for each numeric label the name of the folder that its images were packed from.

        The result is empty unless the labels and the folders match one to one.
        """
        pairs = {
            (str(image.label), posixpath.dirname(image.original))
            for image in self.labelled.values()
        }
        names = {label: posixpath.basename(folder) for label, folder in pairs}
        is_one_to_one = len(pairs) == len(names) == len(set(names.values()) - {""})
        if is_one_to_one and len(names) > 1 and all(map(str.isdecimal, names)):
            return names
        return {}

    def find_classes(self) -> list[str]:
        """Return the classes that the shards state, or else those that their labels name."""
        if self.stated_classes:
            return self.stated_classes
        root = self._options.data
        classes = label_cells.find_distinct(self._labels)
        if len(classes) > max(_FEWEST_CAPTIONS, _SHARE_OF_CAPTIONS * len(self._labels)):
            raise UsageError(
                f"nearly every image in {root} has a label of its own, such as "
                f"{self._labels[0][:_CHARACTERS_SHOWN]!r}. A classifier needs classes, "
                "not captions."
            )
        lists = label_cells.split_into_labels(
            root, self._labels, classes=(), multi_label=self._options.multi_label
        )
        if several := [cell for cell, labels in lists.items() if len(labels) > 1]:
            raise several_labels_error(root, several[0])
        return [self._folder_of_number.get(name, name) for name in classes]

    def _number_labels(self, class_list: ClassList) -> dict[str, int]:
        """Return the output for each label, which is a class's name or its number."""
        classes = class_list.names
        known = NameIndex(classes)
        # Whether labels that are numbers count the classes from 0 or from 1.
        first = label_cells.find_first_number(set(self._labels), class_list)
        are_named_by_numbers = all(map(str.isdecimal, classes))
        numbers = {}
        for label in dict.fromkeys(self._labels):
            number = known.find(self._folder_of_number.get(label, label))
            if number is None:
                number = known.find(label)
            if number is None and label.isdecimal() and not are_named_by_numbers:
                number = int(label) - first
            if number is None or number not in range(len(classes)):
                file = next(name for name, image in self.labelled.items() if image.label == label)
                raise UsageError(
                    f"{self._options.data / file} has the label {label!r}, which is not one of the "
                    f"{len(classes)} classes ({', '.join(classes[:_CLASSES_SHOWN])}, ...). "
                    "Check --classes."
                )
            numbers[label] = number
        return numbers

    def make_entries(self, split: str, class_list: ClassList) -> list[Entry]:
        """Return the index's entries for these images, as the split of that name.

        They are ordered by class and name, as in folders, however they were packed.
        """
        numbers = self._number_labels(class_list)

        def sort_key(file: str) -> tuple[int, list[str]]:
            image = self.labelled[file]
            return numbers[str(image.label)], image.original.split("/")

        entries = []
        for file in sorted(self.labelled, key=sort_key):
            image = self.labelled[file]
            labels = (class_list.names[numbers[str(image.label)]],)
            entries.append(Entry(file, image.original or file, labels, split, image.columns))
        for file in self.unlabelled:
            entries.append(Entry(file, file, (), split, left_out="no label"))
        return entries


def _needs_training_shards(options: Options, *, has_train: bool) -> bool:
    """Whether the command uses the training split. A check does so if there is one."""
    if options.split == "train":
        return True
    if options.purpose == request.CHECK:
        return has_train
    return options.purpose != request.SCORE


def list_shards(
    options: Options, shards: Mapping[str, Sequence[str]], class_list: ClassList | None
) -> Listing:
    """List the images in the `shards`, whose files are given by the name of their split.

    As with folders, a labelled test split stands in for an absent validation split.
    """
    root = options.data
    holds_out = options.val_fraction is not None
    if holds_out and "val" in shards:
        raise UsageError(f"--val-fraction has no effect beside {shards['val'][0]}. Leave it out.")
    needs_train = _needs_training_shards(options, has_train="train" in shards)
    if needs_train and "train" not in shards:
        raise UsageError(f"{root} has no shard with train in its name or its folder's.")
    has_val = "val" in shards or holds_out
    scored = "val" if has_val and options.split != "test" else "test"
    val = _Split(options, shards.get(scored, ()))
    # Scoring needs the training shards too if they must supply the images or the classes.
    can_score_alone = val.labelled and class_list
    reads_train = needs_train or not can_score_alone
    train = _Split(options, shards.get("train", ()) if reads_train else ())
    lacks_train = not train.labelled and (needs_train or not val.labelled)
    lacks_scored = not val.labelled and options.split in shards and options.split != "train"
    if lacks_train or lacks_scored:
        raise UsageError(
            f"a split in {root} has no labelled image. In a tar file, KEY.jpg has its label in "
            "KEY.cls, KEY.json or KEY.txt, or lies in its class's folder."
        )
    if not class_list:
        classes = train.find_classes() if train.labelled else val.find_classes()
        class_list = ClassList(classes)
    if needs_train and options.purpose != request.SCORE and len(class_list.names) == 1:
        raise one_class_error(root, class_list.names[0])
    listing = Listing(root, class_list.names, folders={"train": ""})
    listing.entries = train.make_entries("train", class_list)
    listing.members = {file: image.member for file, image in train.labelled.items()}
    if val.labelled:
        listing.entries += val.make_entries(scored, class_list)
        listing.members |= {file: image.member for file, image in val.labelled.items()}
        if scored == "test":
            listing.note("The test shards are the split that is scored")
    unlabelled = [entry for entry in listing.entries if entry.left_out]
    if unlabelled:
        listing.note(f"Left out {len(unlabelled)} images in the shards that have no label")
    return listing


def locate_members(root: Path) -> dict[str, Extent]:
    """Return where each image lies in the shards below a folder, whatever its label."""
    members = {}
    for shard in create_progress_bar("listing", series.walk_shards(root)):
        for member in series.locate_images(root / shard):
            members[f"{shard}/{member.name}"] = member
    return members
