"""What may import what, and where the tests lie."""

import ast
import re

import pytest

from tools import launch

once = pytest.mark.once


@once
def test_the_package_neither_imports_nor_names_what_the_wheel_lacks():
    for path in (launch.ROOT / "tf_syncnorm").rglob("*.py"):
        code = ast.unparse(ast.parse(path.read_text()))
        pattern = r"(from|import) (tools|tests|examples)\b|\b(tools|examples)/|source folder"
        assert not re.search(pattern, code), path
