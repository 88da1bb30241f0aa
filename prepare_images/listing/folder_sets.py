"""Listing a data set whose images are files of their own.

The *scored* split is the one that is evaluated on: val or test. `options.split` is the one that the
user asks for. `options.purpose` is what the list is for: a training, a score (eval), or a check,
which is treated as a training if there are training images. `listing.note` adds a remark for the
user, with the flag that changes what it tells of.
"""

from collections import Counter
from pathlib import Path

from common.data.folders import describe_others, walk
from common.errors import UsageError
from common.images.class_lists import ClassList, one_class_error
from common.images.index import plain_folders, request
from prepare_images.entries import Entry, Listing
from prepare_images.listing import layout
from prepare_images.listing.folders import ImageFolder
from prepare_images.options import Options
from prepare_images.split_names import find_split_in_name, parse_split_name
from prepare_images.tables import label_table
from prepare_images.tables.label_table import LabelTable

_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # Hugging Face's
_SUBFOLDERS_LOOKED_AT = 9  # to tell whether the images lie in class folders


class FolderSet:
    """Lists the training images and those to score. A `class_list` sets the classes."""

    def __init__(self, options: Options, class_list: ClassList | None) -> None:
        self._options = options
        self._class_list = class_list or ClassList([])
        self._listing = Listing(options.data, classes=list(self._class_list.names))
        has_tables = bool(options.train_labels or options.val_labels)
        self._split_folders = layout.find_split_folders(options.data, has_tables=has_tables)
        self._folders = {
            split: self._open_folder(name) for split, name in self._split_folders.items()
        }
        # Without a folder train/, the training images lie in the root itself.
        self._train_folder = self._folders.get("train") or self._open_folder("")
        self._train_table = options.train_labels
        self._val_table = options.val_labels
        if not has_tables:
            self._find_usual_tables()
        self._is_for_training = options.purpose != request.SCORE
        if options.purpose == request.CHECK and self._folders:
            self._is_for_training = self._has_training_split()

    def _has_training_split(self) -> bool:
        return "train" in self._folders or self._train_table is not None

    def _open_folder(self, folder: str) -> ImageFolder:
        """Return a folder below the root, which knows the other splits' folders."""
        others = {name.partition("/")[0] for name in self._split_folders.values() if name != folder}
        return ImageFolder(self._listing, folder, others)

    def _find_usual_tables(self) -> None:
        """Look for label tables that tools have put beside the images, and use any that are there.

        The test split's table is scored if that split is asked for, or if there is no validation
        split.
        """
        has_val = "val" in self._folders or self._options.val_fraction is not None
        wants_test = self._options.split == "test"
        scored = "val" if has_val and not wants_test else "test"
        self._val_table = self._find_usual_table(scored)
        if not (self._val_table or wants_test):
            self._val_table = self._find_usual_table("val")
        self._train_table = self._find_usual_table("train")

    def _find_usual_table(self, split: str) -> Path | None:
        """Return the table that a tool has put beside images that lie in no class folders."""
        if self._folders and split not in self._folders:
            return None
        root = self._listing.root
        folder = root / self._split_folders.get(split, "")
        subfolders = layout.list_subfolders(folder)[:_SUBFOLDERS_LOOKED_AT]
        with_images = [name for name in subfolders if any(plain_folders.walk_images(folder / name))]
        if len(with_images) > 1:  # these are class folders
            return None
        tables = []
        if self._folders or split == "train":
            tables = [folder / name for name in _METADATA_FILES if (folder / name).is_file()]
        if not tables:
            parquet_files = walk(root, (".parquet",), others=Counter(), loops=[])
            matching = [
                name for name in parquet_files if (find_split_in_name(name) or "train") == split
            ]
            if len(matching) == 1:
                tables = [root / matching[0]]
        if not tables:
            return None
        self._listing.note(f"The labels are those of {tables[0]}", "--train-labels or --val-labels")
        return tables[0]

    def _check_layout(self) -> None:
        """Refuse flags that do not fit the folders, and a training without training images."""
        root = self._listing.root
        val = self._folders.get("val")
        if self._val_table and not (val or "test" in self._folders or self._train_table):
            raise UsageError(f"--val-labels needs a folder val/ in {root}, or --train-labels.")
        if (val or self._val_table) and self._options.val_fraction is not None:
            given = val.path if val else self._val_table
            raise UsageError(f"--val-fraction has no effect, since {given} exists. Leave it out.")
        if val and self._is_for_training and not self._has_training_split():
            raise UsageError(f"{root} has {val.folder}/ but no train/. Add it, or use eval.")

    def _read_table(self, folder: ImageFolder, path: Path) -> LabelTable:
        """Read the label table at `path`, and refuse it if it names no image in the `folder`."""
        # The classes found so far, numbered from 0 or 1 as --classes does it.
        known = self._class_list._replace(names=self._listing.classes)
        table = label_table.read(path, folder.names, known, folder.elsewhere, self._options)
        if not table.rows:
            raise UsageError(f"no row of {path} names an image in {folder.path}. Check both paths.")
        return table

    def _find_classes(self, table: LabelTable | None) -> list[str]:
        """Return the classes of the training table, or else of the class folders."""
        if table:
            return table.find_classes()
        folder = self._train_folder
        if not (self._is_for_training or "train" in self._folders):
            folder = self._folders.get("val") or self._folders.get("test") or folder
        classes = folder.find_classes()
        if not folder.folder:  # in the root, such a name could be mistaken for a split
            for name in filter(parse_split_name, classes):
                self._listing.note(f"{name}/ is taken for a class")
        if classes != sorted(classes):
            self._listing.note(
                "The classes are numbers, so they are in the order 1, 2, 10", "--classes"
            )
        return classes

    def _refuse_one_class(self) -> None:
        """Raise the error for training images of only one class, with a remedy for this layout.

        It comes early, or the scored split's other classes would be taken for misspelt ones.
        """
        (name,) = self._listing.classes
        remedy = ""
        if len(layout.list_subfolders(self._train_folder.path / name)) > 1:
            remedy = f"If the folders inside {name}/ are the classes, move them up beside it."
        for folder in self._folders.values():
            others = [other for other in layout.list_subfolders(folder.path) if other != name]
            if others and folder is not self._train_folder and not self._train_table:
                remedy = (
                    f"Move some images of each class in {folder.folder}/, such as {others[0]}, "
                    f"into {self._train_folder.folder}/."
                )
        raise one_class_error(self._train_folder.path, name, remedy)

    def _choose_scored_split(self) -> str | None:
        """Return "val" or "test", whichever folder is scored, or None if no folder is.

        The test folder is scored if it is asked for, or if it has labels and nothing else
        validates.
        """
        test = self._folders.get("test")
        has_val = "val" in self._folders
        if self._options.split == "test":
            return "test" if test else None
        if not test:
            return "val" if has_val else None
        is_labelled = test.has_class_folders(self._listing.classes)
        holds_out = self._options.val_fraction is not None
        has_other_val = has_val or holds_out
        can_score_test = is_labelled or self._val_table
        if can_score_test and not has_other_val:
            return "test"
        use = "eval --split test scores it" if is_labelled else "predict takes it"
        self._listing.note(f"{test.folder}/ is not used here; {use}")
        return "val" if has_val else None

    def _list_scored(self, split: str) -> list[Entry]:
        """List the images of the scored split's folder. Each of them must have a class.

        The classes come from the validation table if there is one, and else from the subfolders.
        """
        folder = self._folders[split]
        classes = self._listing.classes
        if not self._val_table:
            return folder.label_by_folders(split, classes, "--val-labels")
        if not classes:
            root = self._listing.root
            raise UsageError(f"--val-labels needs a class list: add {root}/train, or --classes.")
        table = self._read_table(folder, self._val_table)
        # A row's `file` is a position in `folder.names`.
        files_in_table = {row.file for row in table.rows}
        missing = [name for file, name in enumerate(folder.names) if file not in files_in_table]
        if missing:
            raise UsageError(
                f"{table.path} has no class for {len(missing)} images, such as "
                f"{missing[0]}. Add a row for each."
            )
        return folder.label_by_table(split, table, classes)

    def _list_train_folder(self, table: LabelTable | None, *, with_val_table: bool) -> list[Entry]:
        """List the training images, labelled by the `table` or else by their class folders.

        With `with_val_table`, images of that folder which the validation table names are listed
        too.
        """
        classes = self._listing.classes
        if not table:
            return self._train_folder.label_by_folders("train", classes, "--train-labels")
        entries = self._train_folder.label_by_table("train", table, classes)
        if with_val_table and self._val_table:
            val_table = self._read_table(self._train_folder, self._val_table)
            entries += self._train_folder.label_by_table("val", val_table, classes)
        self._train_folder.leave_out_unlabelled(entries)
        return entries

    def _note_roles(self, scored: str | None) -> None:
        """Say which folder is which split, unless they have the plain names."""
        if not scored:
            return
        train_name = self._train_folder.path.name
        scored_name = self._folders[scored].path.name
        is_plain_train = train_name.lower() == "train" or not self._is_for_training
        if not (is_plain_train and scored_name.lower() in plain_folders.VAL_NAMES):
            trained = f"{train_name}/ is the training split, and " if self._is_for_training else ""
            self._listing.note(f"{trained}{scored_name}/ is the split that is scored")

    def _note_other_files(self) -> None:
        """Tell the user of the files that were passed over because they are no images."""
        counts: Counter[str] = Counter()
        for folder in {self._train_folder, *self._folders.values()}:
            counts += folder.other_files
        for text in describe_others(counts):
            self._listing.note(text)

    def list_images(self) -> Listing:
        """Return the classes, the images of the splits that are needed, and notes on guesses."""
        listing = self._listing
        self._check_layout()
        wanted_split = "test" if self._options.split == "test" else "val"
        needs_train_folder = self._is_for_training or self._options.split == "train"
        # A score needs the training table for its classes, or for the images that it names.
        needs_table = needs_train_folder or not listing.classes or wanted_split not in self._folders
        table = None
        if self._train_table and needs_table:
            table = self._read_table(self._train_folder, self._train_table)
        if not listing.classes:
            listing.classes = self._find_classes(table)
        if self._is_for_training and len(listing.classes) == 1:
            self._refuse_one_class()
        scored = self._choose_scored_split()
        self._note_roles(scored)

        labelled = []
        if needs_train_folder or not scored:
            labelled += self._list_train_folder(table, with_val_table=not scored)
        if scored:
            labelled += self._list_scored(scored)
        test = self._folders.get("test")
        may_list_test = self._is_for_training and scored != "test"
        if may_list_test and test and test.has_class_folders(listing.classes):
            labelled += test.label_by_folders("test", listing.classes, "--val-labels")

        # The entries so far are those that the folders have left out.
        listing.entries = labelled + listing.entries
        listing.folders = dict.fromkeys(("train", "val"), self._train_folder.folder)
        listing.folders.update(self._split_folders)
        self._note_other_files()
        return listing
