"""Groups that are guessed from the names of files and folders.

Such a guess only keeps images together in a split that we make, which costs almost nothing if it
is wrong. It never takes an image out of the user's own split.

A *stem* is a file's name without its folder and suffix. A *key* names an image's group, and is ""
for an image that has none.

`Names` has lists by image: the `paths` below the split's folder, and the `classes`. `Groups` has
each image's key, and words that tell the user where the keys come from.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from prepare_images.grouping.ids import Groups, Names, joins_any_images

_PERSON = re.compile(
    r"(?<![a-z])(?:(?:patient|subject|participant|person|donor|animal|mouse|subj?|pat|pt)"
    r"[ _-]?(?:id[ _-]?)?[a-z]?\d+|sub-[a-z0-9]+"  # the second is BIDS's
    r"|tcga-\w\w-\w{4}|brats-[a-z]{3}-\d{5}|\d{3}_s_\d{4}|(?<=sob_[bm]_)[a-z]+-\d+-\d+)"
)
_SOURCE = re.compile(r"(?<![a-z])(?:case|lesion|slide|specimen|video|vid|clip)[ _-]?\d+")
_BEFORE_ROBOFLOW_HASH = re.compile(r".+(?=\.rf\.\w+$)")
_BEFORE_A_PART = re.compile(
    r".*\d[a-z]?(?=[ _-]+(?:frame|slice|visit|ses|session|shot|view|tile|patch|crop|aug|tp)"
    r"[ _-]?\d+)"
)
_COPY_SUFFIX = re.compile(r"(?<=\d)(?: ?\(\d{1,2}\)| - copy| copy(?: \d)?)+$")  # of a file manager
_LAST_WORD = re.compile(r"(?P<rest>.*\d.*)[ _.-]+(?P<word>\d{1,3}|[a-z0-9]*[a-z][a-z0-9]*)")
_FIRST_WORD = re.compile(r"(?P<word>[a-z][a-z0-9]*)[ _.-]+(?P<rest>.*\d.*)")
_WORDS = re.compile("[a-z]+")
_FEWEST_SUBFOLDERS = 5
_FEWEST_STEMS = 5  # that a word must follow, to be taken for a variant such as "top" or "flipped"


def _has_one_group_per_class(keys: Sequence[str], classes: Sequence[str]) -> bool:
    """Whether each class has at most one group, so that the groups only repeat the classes.

    That is so with cat_001 to cat_500, or with CLASS/images/. The lists are by image.
    """
    keys_by_class: dict[str, set[str]] = defaultdict(set)
    for class_name, key in zip(classes, keys, strict=True):
        if key:
            keys_by_class[class_name].add(key)
    return all(len(class_keys) == 1 for class_keys in keys_by_class.values())


def _find_subjects(pattern: re.Pattern[str], paths: Sequence[str], names: Names) -> list[str]:
    """Return a key for each path: the first match of `pattern`, such as patient12, or "".

    A match that shares a word with the image's class does not count, as mouse12 in the class mouse.
    """
    keys = []
    class_words = {name: set(_WORDS.findall(name.lower())) for name in set(names.classes)}
    for path, class_name in zip(paths, names.classes, strict=True):
        matches = (match[0] for match in pattern.finditer(path))
        subjects = (
            key
            for key in matches
            if key not in class_name.lower()
            and class_words[class_name].isdisjoint(_WORDS.findall(key))
        )
        keys.append(next(subjects, ""))
    return keys


def _group_by_subfolders(paths: Sequence[str], names: Names) -> Iterator[Groups]:
    """Yield at most one grouping, in which each subfolder is a group.

    `paths` lack their class folders. The first level with enough folders to be patients counts.
    Without such a level the deepest does, provided that all images lie below class folders.
    """
    folders = [path.split("/")[:-1] for path in paths]
    keys: list[str] = []
    for depth in range(1, max(map(len, folders), default=0) + 1):
        keys = ["/".join(parts[:depth]) for parts in folders]
        is_many = len(set(keys) - {""}) >= _FEWEST_SUBFOLDERS
        if is_many and not _has_one_group_per_class(keys, names.classes):
            yield Groups(keys, "subfolder")
            return
    lie_in_class_folders = all(
        len(stripped) < len(whole) for stripped, whole in zip(paths, names.paths, strict=True)
    )
    if keys and lie_in_class_folders:
        yield Groups(keys, "subfolder")


def _drop_variant(pattern: re.Pattern[str], stems: Sequence[str], names: Names) -> list[str]:
    """Return each stem without its variant word, as in 1041_3, part17_top or leaf20_flipped.

    `pattern` cuts a stem into a `word` and the `rest`. The word is a variant if it occurs with many
    different rests, and is not the image's class. Other stems are returned whole.
    """
    matches = [pattern.fullmatch(stem) for stem in stems]
    rests_by_word: dict[str, set[str]] = defaultdict(set)
    for match in matches:
        if match:
            rests_by_word[match["word"]].add(match["rest"])
    variants = {word for word, rests in rests_by_word.items() if len(rests) >= _FEWEST_STEMS}
    keys = []
    for stem, match, class_name in zip(stems, matches, names.classes, strict=True):
        is_variant = match and match["word"] in variants and match["word"] != class_name.lower()
        keys.append(match["rest"] if match and is_variant else stem)
    return keys


def _keep_repeated(keys: Sequence[str], stems: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return the keys, with "" in place of each that makes no useful group.

    A useful group has images with different stems, and does not hold the whole of a class.
    """
    stems_per_key = Counter(key for key, _ in set(zip(keys, stems, strict=True)))
    class_sizes = Counter(classes)
    sizes = Counter(zip(keys, classes, strict=True))
    whole_classes = {
        key for (key, name), size in sizes.items() if size > 1 and size == class_sizes[name]
    }
    return [key if stems_per_key[key] > 1 and key not in whole_classes else "" for key in keys]


def _prefix_with_class(keys: Sequence[str], names: Names) -> list[str]:
    """Return the keys as CLASS/KEY, so that no group spans two classes. An empty key stays so."""
    return [f"{name}/{key}" if key else "" for name, key in zip(names.classes, keys, strict=True)]


def _match_starts(pattern: re.Pattern[str], stems: Sequence[str]) -> list[str]:
    """Return the start of each stem that the pattern matches, or ""."""
    matches = map(pattern.match, stems)
    return [match[0] if match else "" for match in matches]


def _guess_each_way(names: Names) -> Iterator[Groups]:
    """Yield each way in which the images may be grouped, the widest first."""
    paths = [path.lower() for path in names.strip_class_folders()]
    yield Groups(_find_subjects(_PERSON, paths, names), "the patient in each name")
    yield from _group_by_subfolders(paths, names)
    yield Groups(_find_subjects(_SOURCE, paths, names), "the case or video in each name")
    stems = list(map(posixpath.basename, paths))
    starts = _match_starts(_BEFORE_A_PART, stems)
    yield Groups(starts, "each name's start")
    originals = _match_starts(_BEFORE_ROBOFLOW_HASH, stems)
    yield Groups(_prefix_with_class(originals, names), "Roboflow's original")
    plain_stems = [_COPY_SUFFIX.sub("", stem) for stem in stems]
    keys = _keep_repeated(_drop_variant(_LAST_WORD, plain_stems, names), stems, names.classes)
    yield Groups(keys, "each name without its last part")
    keys = _prefix_with_class(_drop_variant(_FIRST_WORD, plain_stems, names), names)
    yield Groups(_keep_repeated(keys, stems, names.classes), "each name without its first word")


def guess(names: Names) -> Groups | None:
    """Return the first guess that joins any images, without making each class a single group."""
    for groups in _guess_each_way(names):
        if joins_any_images(groups) and not _has_one_group_per_class(groups.keys, names.classes):
            return groups
    return None
