"""Runs the Python blocks of each page of the manual, and writes down how the page ended."""

import multiprocessing
import os
import re
import runpy
import sys
import traceback
from pathlib import Path

from tools.fork import split_cpu
from tools.launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (\S+) -->\n+)?```python\n(.*?)```", re.DOTALL)


def code(page):
    return "\n".join(block for source, block in BLOCK.findall(page.read_text()) if not source)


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
