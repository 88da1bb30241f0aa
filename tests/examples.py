"""Runs a page's Python example as it is written."""

import re

from tests.contract.driver import ROOT


def run(page, number=0, **names):
    """`names` are those that the example leaves to its reader. Returns all names afterwards."""
    text = (ROOT / page).read_text(encoding="utf-8")
    exec(compile(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number], page, "exec"), names)
    return names
