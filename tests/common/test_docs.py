import importlib
import io
import re
from contextlib import redirect_stdout
from functools import cache

import pytest

import common
from common.cli import recipes, self_test
from common.deploy import predict
from prepare_images.options import Options as PrepareOptions
from tensorflow_vnet.commands import predict_export
from tests.common import documented
from tools import releases, results


def test_the_results_table_is_current():
    assert results.format_page() == results.PAGE.read_text(encoding="utf-8"), "run: make results"
    assert "`imagenet-amp` [0.7693]" in results.format_recipes_not_run()


def test_the_list_of_device_reports_is_current():
    page = results.HARDWARE_PAGE.read_text(encoding="utf-8")
    assert results.format_hardware_page() == page, "run: make results"


def test_only_a_vendors_own_recipe_says_reproduced_and_every_figure_names_its_data():
    assert "reproduced" in results.format_results("published")
    assert "reproduced" not in results.format_results("baseline")
    for file in results.ROOT.glob("*/recipes/*.yaml"):
        if expected := recipes.read_yaml(file).get("expected"):
            assert expected["data"], file
            assert expected["kind"] == "baseline" or expected["link"].startswith("https://"), file


def test_the_manual_names_releases_by_number_and_the_changelog_has_each():
    changelog = (results.ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    current = common.__version__.rpartition(".")[0]
    assert set(re.findall(r"^## (.*)", changelog, re.MULTILINE)) == {current, *releases.COMMITS}
    text = changelog + "".join(page.read_text("utf-8") for page in documented.shared_pages())
    assert [commit for commit in releases.COMMITS.values() if commit in text] == []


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


# Flags in the docs' sentences that are for Docker, podman or sbatch.
OF_OTHER_TOOLS = {
    "docs/install.md": {"--gpus", "--shm-size", "--user", "--userns"},
    "docs/tutorials/cluster.md": {"--gpus-per-node", "--partition", "--time"},
}
OF_OTHER_APPS = {"mindspore_slb": {"--resnet-version"}}


def read_help(parse):
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit, match="0"):
        parse(["--help"])
    return printed.getvalue()


def flags_in_help(parse):
    return set(re.findall(r"^  (--[\w-]+)", read_help(parse), re.MULTILINE))


@cache
def commands_taken_by(app):
    text = read_help(importlib.import_module(f"{app}.arguments").read)
    listing = text.partition("commands (each has its own --help):\n")[2].partition("\n\n")[0]
    listed = re.findall(r"^  ([a-z-]+) ", listing, re.MULTILINE)
    return documented.commands_of_app(app) | set(listed)


@cache
def flags_taken_by(app):
    """Return an app's settings, and the flags of its commands that have a parser of their own."""
    flags = documented.flags_of_app(app) | documented.flags_of(self_test.Options) | {"--help"}
    if "prepare" in commands_taken_by(app):
        flags |= documented.flags_of(PrepareOptions)
    if "inference" in commands_taken_by(app):
        flags |= flags_in_help(importlib.import_module(f"{app}.commands.inference_config").read)
    return flags


def test_only_our_programs_flags_are_read_from_a_page():
    page = """Give `--one-flag N` or `train --two_flags`, but not `pip install --user`. A --dash.
```bash
docker run --rm image
srun --nodes 2 bash run.sh eval --three \\
    --four
bash run.sh train.py --five
```"""
    assert documented.flags_in(page) == {"--one-flag", "--two-flags", "--three", "--four", "--five"}
    assert documented.commands_in(page) == {"eval"}


@pytest.mark.parametrize("app", documented.APPS)
def test_an_app_takes_the_commands_and_flags_of_its_readme(app):
    text = (documented.ROOT / app / "README.md").read_text(encoding="utf-8")
    flags = documented.flags_in(text) - OF_OTHER_APPS.get(app, set())
    assert len(flags) > 10
    assert flags - flags_taken_by(app) == set()
    assert documented.commands_in(text) - commands_taken_by(app) == set()


def test_some_program_takes_each_command_and_flag_of_the_shared_pages():
    flags = flags_in_help(predict.main).union(*map(flags_taken_by, documented.APPS))
    flags |= flags_in_help(predict_export.main)  # reprise-predict on a V-Net's export
    commands = set().union(*map(commands_taken_by, documented.APPS))
    for page in documented.shared_pages():
        name = str(page.relative_to(documented.ROOT))
        text = page.read_text(encoding="utf-8")
        assert documented.flags_in(text) - flags - OF_OTHER_TOOLS.get(name, set()) == set(), name
        assert documented.commands_in(text) - commands == set(), name


def test_prepare_takes_the_flags_of_its_page():
    text = (documented.ROOT / "docs/preparing.md").read_text(encoding="utf-8")
    of_training = {"--recipe"}
    assert documented.flags_in(text) - documented.flags_of(PrepareOptions) <= of_training


@pytest.mark.parametrize("app", documented.APPS)
def test_what_a_release_has_documented_is_still_there(app):
    released = documented.read_released()[app]
    assert released["commands"] - commands_taken_by(app) == set()
    assert released["flags"] - documented.flags_of_app(app) == set()


@pytest.mark.parametrize("app", sorted(set(documented.APPS) - {"tensorflow_vnet"}))
def test_the_classifiers_share_one_vocabulary(app):
    words = "train --data x --model resnet18 --image-size 64 --lr 0.5 --schedule cosine"
    config = importlib.import_module(f"{app}.arguments").read(
        [*words.split(), "--crop-scale=.5,1"]
    )[1]
    assert (config.model.lower(), config.image_size, config.lr) == ("resnet18", 64, 0.5)
    assert (config.schedule.lower(), config.crop_scale) == ("cosine", (0.5, 1))
