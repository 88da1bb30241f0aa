import re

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
    pages = [*results.ROOT.glob("*.md"), *results.ROOT.glob("docs/*.md")]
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
