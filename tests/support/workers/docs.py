"""Runs the Python blocks of each page of the manual, and writes down how the page ended."""

import multiprocessing
import os
import re
import runpy
import sys
import traceback
from pathlib import Path

import pytest
import tensorflow as tf

from tools.fork import split_cpu
from tools.launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- (\S+) -->\n+)?```python\n(.*?)```", re.DOTALL)


def code(page):
    return "\n".join(block for source, block in BLOCK.findall(page.read_text()) if not source)


def collide_two_strategies():
    """Raises and catches the error that the troubleshooting page's block must work after."""

    def all_reduce(size):
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

        def replica():
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.ones(size))

        tf.function(lambda: strategy.run(replica), autograph=False)()

    all_reduce(4)
    with pytest.raises(tf.errors.OpError, match="Shape mismatch in the collective instance"):
        all_reduce(7)


def run_page(page, folder):
    folder.mkdir()
    os.chdir(folder)
    split_cpu(2)
    try:
        if page.stem == "troubleshooting":
            collide_two_strategies()
        # As a file, because AutoGraph reads the source.
        (folder / "page.py").write_text(code(page))
        runpy.run_path(str(folder / "page.py"), run_name="__main__")
        (folder / "outcome").write_text("passed")
    except (Exception, pytest.fail.Exception):
        (folder / "outcome").write_text(traceback.format_exc())


if __name__ == "__main__":
    # Each page gets a fresh runtime, forked from one slow import.
    for page in filter(code, PAGES):
        arguments = page, Path(sys.argv[1], page.stem)
        child = multiprocessing.get_context("fork").Process(target=run_page, args=arguments)
        child.start()
        child.join()
