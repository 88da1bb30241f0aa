import importlib
import re
from pathlib import Path

import pytest
import yaml

from common import settings
from common.cli import recipes
from tools import results


def test_the_results_table_is_current():
    assert results.page() == results.PAGE.read_text(encoding="utf-8"), "run: make results"
    assert "`imagenet-amp` [0.7693]" in results.not_run()


def test_only_a_vendors_own_recipe_says_reproduced_and_every_figure_names_its_data():
    assert "reproduced" in results.table("published")
    assert "reproduced" not in results.table("baseline")
    for file in results.ROOT.glob("*/recipes/*.yaml"):
        if expected := recipes.read_yaml(file).get("expected"):
            assert expected["data"], file
            assert expected["kind"] == "baseline" or expected["link"].startswith("https://"), file


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*results.ROOT.glob("*.md"), *results.ROOT.glob("docs/**/*.md")]
    pages += [run.with_name("README.md") for run in results.ROOT.glob("*/run.sh")]
    for page in pages:
        for link in re.findall(r"]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), (page, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page, link)


DOCUMENTED = yaml.safe_load(Path(__file__).with_name("documented.yaml").read_text())


@pytest.mark.parametrize("app", DOCUMENTED)
def test_the_documented_commands_and_flags_are_still_there(app):
    commands = importlib.import_module(f"{app}.arguments").GROUPS
    known = settings.spellings(importlib.import_module(f"{app}.config").Config)
    assert set(DOCUMENTED[app]["commands"].split()) <= commands.keys()
    assert set(DOCUMENTED[app]["flags"].split()) <= set(map(settings.flag, known))


@pytest.mark.parametrize("app", sorted(DOCUMENTED.keys() - {"tensorflow_vnet"}))
def test_the_classifiers_share_one_vocabulary(app):
    words = "train --data x --model resnet18 --image-size 64 --lr 0.5 --schedule cosine"
    config = importlib.import_module(f"{app}.arguments").read(
        [*words.split(), "--crop-scale=.5,1"]
    )[1]
    assert (config.model.lower(), config.image_size, config.lr) == ("resnet18", 64, 0.5)
    assert (config.schedule.lower(), config.crop_scale) == ("cosine", (0.5, 1))
