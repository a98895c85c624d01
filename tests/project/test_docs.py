"""Every Python block in the docs runs, or is part of a file that other tests run."""

import inspect
import json
import re

import pytest

from tests.support.workers.docs import BLOCK, PAGES, code
from tools import launch
from tools.bench import report
from tools.launch import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def stripped(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


@each_page
def test_excerpts_match_their_files(page):
    for source, block in BLOCK.findall(page.read_text()):
        assert not source or stripped(block) in stripped((ROOT / source).read_text()), source


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def recorded():
    return {
        part: json.loads((ROOT / f"docs/benchmarks/{part}.json").read_text())["results"]
        for part in inspect.signature(report.headline).parameters
    }


def test_the_readme_has_the_recorded_figures_and_no_others():
    readme, table = PAGES[0].read_text(), report.headline(**recorded())
    assert table in readme, f"Put these tables into README.md:\n{table}"
    assert not re.findall(r"[\d.]+(?:×|%| m?s\b)", readme.replace(table, ""))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    launch.run(launch.PYTHON, "-m", "tests.support.workers.docs", folder)
    return folder


@pytest.mark.processes
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_blocks_run(outcomes, page):
    assert (outcomes / page.stem / "outcome").read_text() == "passed"
