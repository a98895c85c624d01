"""Every Python block in the docs runs, or is part of a file that other tests run."""

import json
import multiprocessing
import os
import re
import runpy
import sys
import traceback
from pathlib import Path

import pytest

from tools import launch
from tools.bench import report
from tools.fork import split_cpu
from tools.launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (\S+) -->\n+)?```python\n(.*?)```", re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def stripped(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


def code(page):
    return "\n".join(block for source, block in BLOCK.findall(page.read_text()) if not source)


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
    parts = ("exchange", "layer", "scaling", "accuracy")
    return {
        part: json.loads((ROOT / f"docs/benchmarks/{part}.json").read_text())["results"]
        for part in parts
    }


def test_the_readme_has_the_recorded_figures_and_no_others():
    readme, table = PAGES[0].read_text(), report.headline(**recorded())
    assert table in readme, f"Put this table into README.md:\n{table}"
    assert not re.findall(r"[\d.]+(?:×|%| m?s\b)", readme.replace(table, ""))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    launch.run(launch.PYTHON, "-m", "tests.project.test_docs", folder)
    return folder


@pytest.mark.processes
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_blocks_run(outcomes, page):
    assert (outcomes / page.stem / "outcome").read_text() == "passed"


def run_page(page, folder):
    folder.mkdir()
    os.chdir(folder)
    split_cpu(2)
    try:
        # As a file, because AutoGraph reads the source.
        (folder / "page.py").write_text(code(page))
        runpy.run_path(str(folder / "page.py"), run_name="__main__")
        (folder / "outcome").write_text("passed")
    except Exception:
        (folder / "outcome").write_text(traceback.format_exc())


if __name__ == "__main__":
    # Each page gets a fresh runtime, forked from one slow import.
    for page in filter(code, PAGES):
        arguments = page, Path(sys.argv[1], page.stem)
        child = multiprocessing.get_context("fork").Process(target=run_page, args=arguments)
        child.start()
        child.join()
