"""The titles of columns that hold the id of a patient, a case or a study."""

import re

_ID = r"[ _.-]?(u?id|no|nr|number|name|code|key)s?"
# The widest group comes first.
TITLES = (
    re.compile(rf"(patient|subject|participant|person|individual|donor|animal)({_ID})?|pid|mrn"),
    re.compile(rf"(case|lesion|specimen|slide|wsi|video|clip)({_ID})?"),
    re.compile(rf"(group|study|exam|series|session|scan|sequence|seq|track)(instance)?{_ID}"),
)
_FEWEST_UNDER_A_BARE_TITLE = 8


def is_title(title: str) -> bool:
    return any(pattern.fullmatch(title.lower()) for pattern in TITLES)


def holds_ids(title: str, values: set[str]) -> bool:
    """Whether a column with one of the `TITLES` and these distinct values really holds ids.

    A bare title such as "person", without "id" or the like, may also head a flag or a kind. Its
    values must then be many, or be codes with digits.
    """
    is_bare = not re.search(f"({_ID}|mrn)$", title.lower())
    are_coded = all(re.search(r"\d", value) for value in values) and not values <= {"0", "1"}
    if is_bare and not are_coded:
        return len(values) >= _FEWEST_UNDER_A_BARE_TITLE
    return len(values) > 1
