"""--help and --version, which need no framework and so are read in this process."""

import importlib
import re
import shlex

import pytest

from common import __version__, settings
from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT

pytestmark = pytest.mark.parametrize("app", [app.name for app in UNDER_TEST])


def printed_by(app, capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"{app}.arguments").read(words)
    return capsys.readouterr().out


def test_help_opens_with_examples_that_parse_and_the_recipes_and_the_main_flags(app, capsys):
    arguments = importlib.import_module(f"{app}.arguments")
    for command in filter(arguments.GROUPS.get, arguments.GROUPS):  # those that take flags
        opening, _, flags = printed_by(app, capsys, command, "--help").partition("main flags:")
        examples = re.findall(r"^  bash run.sh(.*)", opening, re.MULTILINE)
        assert 2 <= len(examples) <= 3
        for example in examples:
            if "--self-test" not in example:
                assert arguments.read(shlex.split(example))
        recipes = {file.stem for file in (ROOT / app).glob("recipes/*.yaml")}
        assert recipes <= set(re.split(r"[\s,]+", opening))
        main = re.findall(r"^  (--[\w-]+)", flags.partition("\n\n")[0], re.MULTILINE)
        assert main[0] == "--recipe" and len(main) <= 13
        assert not re.search(r"--[\w-]+ X\b", flags)


def test_every_setting_is_described_by_a_phrase(app):
    rules = settings.get_rules(importlib.import_module(f"{app}.config").Config)
    assert [name for name, rule in rules.items() if len(rule.help.split()) < 2] == []


def test_version_names_the_release_and_the_packages(app, capsys):
    assert re.match(
        rf"reprise {__version__}, {app} .*numpy \d", printed_by(app, capsys, "--version")
    )
