import re

from tools import results


def test_the_results_table_is_current():
    assert results.page() == results.PAGE.read_text(encoding="utf-8"), "run: make results"
    assert re.search(r"`imagenet-amp` \| top1 0.7693 .*\| not run \|", results.table())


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
