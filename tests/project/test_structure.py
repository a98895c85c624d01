"""What may import what, and where the tests lie."""

import ast
import re

import pytest

from tests.conftest import SLOWEST
from tools.launch import ROOT

pytestmark = pytest.mark.once
TESTS, PACKAGE = ROOT / "tests", ROOT / "tf_syncnorm"


def test_the_package_neither_imports_nor_names_what_the_wheel_lacks():
    for path in PACKAGE.rglob("*.py"):
        code = ast.unparse(ast.parse(path.read_text()))
        pattern = r"(from|import) (tools|tests|examples)\b|\b(tools|examples)/|source folder"
        assert not re.search(pattern, code), path


def references(source):
    """Each import in `source`, and each string that could import a module in another process."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\btests\.[\w.]+|\bfrom tests\S* import .*", node.value)


def test_no_file_imports_or_starts_a_test_file():
    """What two test files need belongs in support/, so that either can move or change alone."""
    found = [
        f"{path.relative_to(ROOT)}: {reference}"
        for path in TESTS.rglob("*.py")
        for reference in references(path.read_text())
        if re.search(r"\btest_", reference)
    ]
    assert not found


def test_each_folder_of_tests_has_its_folder_in_the_package():
    def public_name(folder):
        return "/".join(part.lstrip("_") for part in folder.parts)

    known = {public_name(path.parent.relative_to(PACKAGE)) for path in PACKAGE.rglob("__init__.py")}
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert set(map(public_name, folders)) - known == {"project"}
    # Without this file, pytest would take two test files of one name for the same module.
    assert [folder for folder in folders if not (TESTS / folder / "__init__.py").exists()] == []


def test_the_files_that_are_listed_as_slowest_exist():
    """An entry that has gone stale would make the suite slower, and nothing would say so."""
    assert [name for name in SLOWEST if not (TESTS / name).is_file()] == []


def test_the_tests_that_the_makefile_names_exist():
    """CI runs few of its targets."""
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", " ")
    quick, legacy = re.findall(r"^(?:QUICK|ON_TF_KERAS) = (.*)", makefile, re.MULTILINE)
    names = [*quick.split(), *legacy.split(), *re.findall(r"\btests/([\w/]+\.py)", makefile)]
    assert [name for name in names if not (TESTS / name).exists()] == []
