"""Listing a data set whose images are files of their own."""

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
from prepare_images.split_names import split_called, split_mentioned_in
from prepare_images.tables import label_table
from prepare_images.tables.label_table import LabelTable

_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # Hugging Face's
_SUBFOLDERS_LOOKED_AT = 9


class FolderSet:
    """Lists the training images and those to score. A `class_list` sets the classes."""

    def __init__(self, options: Options, class_list: ClassList | None) -> None:
        self._options = options
        self._class_list = class_list or ClassList([])
        self._listing = Listing(options.data, classes=list(self._class_list.names))
        has_tables = bool(options.train_labels or options.val_labels)
        self._split_folders = layout.find_split_folders(options.data, has_tables=has_tables)
        self._folders = {split: self._open(name) for split, name in self._split_folders.items()}
        self._source = self._folders.get("train") or self._open("")  # of the training images
        self._train_table = options.train_labels
        self._val_table = options.val_labels
        if not has_tables:
            self._find_usual_tables()
        only_scored_folders = self._folders and not ("train" in self._folders or self._train_table)
        is_check_of_scored = options.purpose == request.CHECK and only_scored_folders
        self._trains = not (options.purpose == request.SCORE or is_check_of_scored)

    def _open(self, folder: str) -> ImageFolder:
        others = {name.partition("/")[0] for name in self._split_folders.values() if name != folder}
        return ImageFolder(self._listing, folder, others)

    def _find_usual_tables(self) -> None:
        has_val = "val" in self._folders or self._options.val_fraction is not None
        wants_test = self._options.split == "test"
        self._val_table = self._find_usual_table("val" if has_val and not wants_test else "test")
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
        if sum(any(plain_folders.walk_images(folder / name)) for name in subfolders) > 1:
            return None
        tables = []
        if self._folders or split == "train":
            tables = [folder / name for name in _METADATA_FILES if (folder / name).is_file()]
        if not tables:
            parquet_files = walk(root, (".parquet",), Counter(), [])
            of_split = [n for n in parquet_files if (split_mentioned_in(n) or "train") == split]
            tables = [root / of_split[0]] if len(of_split) == 1 else []
        if not tables:
            return None
        self._listing.note(f"The labels are those of {tables[0]}", "--train-labels or --val-labels")
        return tables[0]

    def _check_layout(self) -> None:
        root = self._listing.root
        val = self._folders.get("val")
        if self._val_table and not (val or "test" in self._folders or self._train_table):
            raise UsageError(f"--val-labels needs a folder val/ in {root}, or --train-labels.")
        if (val or self._val_table) and self._options.val_fraction is not None:
            given = val.path if val else self._val_table
            raise UsageError(f"--val-fraction has no effect, since {given} exists. Leave it out.")
        if val and self._trains and not ("train" in self._folders or self._train_table):
            raise UsageError(f"{root} has {val.folder}/ but no train/. Add it, or use eval.")

    def _read_table(self, folder: ImageFolder, path: Path) -> LabelTable:
        known = self._class_list._replace(names=self._listing.classes)
        table = label_table.read(path, folder.names, known, folder.elsewhere, self._options)
        if not table.rows:
            raise UsageError(f"no row of {path} names an image in {folder.path}. Check both paths.")
        return table

    def _find_classes(self, table: LabelTable | None) -> list[str]:
        if table:
            return table.find_classes()
        folder = self._source
        if not (self._trains or "train" in self._folders):
            folder = self._folders.get("val") or self._folders.get("test") or folder
        classes = folder.find_classes()
        for name in classes if not folder.folder else ():
            if split_called(name):
                self._listing.note(f"{name}/ is taken for a class")
        if classes != sorted(classes):
            self._listing.note(
                "The classes are numbers, so they are in the order 1, 2, 10", "--classes"
            )
        return classes

    def _refuse_one_class(self) -> None:
        """Refuse it here, or the scored split's other classes would be taken for misspelt ones."""
        (name,) = self._listing.classes
        remedy = ""
        if len(layout.list_subfolders(self._source.path / name)) > 1:
            remedy = f"If the folders inside {name}/ are the classes, move them up beside it."
        for folder in self._folders.values():
            others = [other for other in layout.list_subfolders(folder.path) if other != name]
            if others and folder is not self._source and not self._train_table:
                remedy = (
                    f"Move some images of each class in {folder.folder}/, such as {others[0]}, "
                    f"into {self._source.folder}/."
                )
        raise one_class_error(self._source.path, name, remedy)

    def _choose_scored_split(self) -> str | None:
        """Return the split whose folder is scored. Test may be asked for, or stand for val."""
        test = self._folders.get("test")
        has_val = "val" in self._folders
        if self._options.split == "test" or not test:
            return "test" if test else "val" if has_val and self._options.split != "test" else None
        is_labelled = test.has_class_folders(self._listing.classes)
        holds_out = self._options.val_fraction is not None
        if not (has_val or holds_out) and (is_labelled or self._val_table):
            return "test"
        use = "eval --split test scores it" if is_labelled else "predict takes it"
        self._listing.note(f"{test.folder}/ is not used here; {use}")
        return "val" if has_val else None

    def _list_scored(self, split: str) -> list[Entry]:
        folder = self._folders[split]
        classes = self._listing.classes
        if not self._val_table:
            return folder.label_by_folders(split, classes, "--val-labels")
        if not classes:
            root = self._listing.root
            raise UsageError(f"--val-labels needs a class list: add {root}/train, or --classes.")
        table = self._read_table(folder, self._val_table)
        if missing := sorted(set(range(len(folder.names))) - {row.file for row in table.rows}):
            raise UsageError(
                f"{table.path} has no class for {len(missing)} images, such as "
                f"{folder.names[missing[0]]}. Add a row for each."
            )
        return folder.label_by_table(split, table, classes)

    def _list_source(self, table: LabelTable | None, *, with_val_table: bool) -> list[Entry]:
        """List the training images, and any validation images that a table names among them."""
        classes = self._listing.classes
        if not table:
            return self._source.label_by_folders("train", classes, "--train-labels")
        entries = self._source.label_by_table("train", table, classes)
        if with_val_table and self._val_table:
            val_table = self._read_table(self._source, self._val_table)
            entries += self._source.label_by_table("val", val_table, classes)
        self._source.leave_out_unlabelled(entries)
        return entries

    def _note_roles(self, scored: str | None) -> None:
        """Say which folder is which split, unless they have the plain names."""
        if not scored:
            return
        train_name = self._source.path.name
        scored_name = self._folders[scored].path.name
        is_plain_train = train_name.lower() == "train" or not self._trains
        if not (is_plain_train and scored_name.lower() in plain_folders.VAL_NAMES):
            trained = f"{train_name}/ is the training split, and " if self._trains else ""
            self._listing.note(f"{trained}{scored_name}/ is the split that is scored")

    def list_images(self) -> Listing:
        listing = self._listing
        self._check_layout()
        wanted = "test" if self._options.split == "test" else "val"
        needs_source = self._trains or self._options.split == "train"
        table = None
        if self._train_table and (
            needs_source or not listing.classes or wanted not in self._folders
        ):
            table = self._read_table(self._source, self._train_table)
        listing.classes = listing.classes or self._find_classes(table)
        if self._trains and len(listing.classes) == 1:
            self._refuse_one_class()
        scored = self._choose_scored_split()
        self._note_roles(scored)
        labelled = []
        if needs_source or not scored:
            labelled += self._list_source(table, with_val_table=not scored)
        if scored:
            labelled += self._list_scored(scored)
        test = self._folders.get("test")
        if self._trains and test and scored != "test" and test.has_class_folders(listing.classes):
            labelled += test.label_by_folders("test", listing.classes, "--val-labels")
        listing.entries[:0] = labelled
        listing.folders = dict.fromkeys(("train", "val"), self._source.folder) | self._split_folders
        other_files = sum(
            (f.other_files for f in {self._source, *self._folders.values()}), Counter()
        )
        for text in describe_others(other_files):
            listing.note(text)
        return listing
