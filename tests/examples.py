"""Runs a page's Python example as it is written."""

import re

from tests.contract.driver import ROOT


def run(page, **names):
    """`names` are those that the example leaves to its reader. Returns all names afterwards."""
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    exec(compile(code, page, "exec"), names)
    return names
