"""A private name that TensorFlow or Keras has renamed is an error, and never a wrong answer."""

import ast
import importlib.machinery
import inspect
import pkgutil
import re
import textwrap
from types import CodeType

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import keras
from tf_syncnorm._compat import names, private
from tools.launch import PYTHON, ROOT, run


def renamed(value, old):
    """Compiled code as it would be if `old` had another name wherever it occurs."""
    if isinstance(value, str):
        return value.replace(old, "renamed") if value == old or " " in old else value
    if isinstance(value, tuple | frozenset):
        return type(value)(renamed(part, old) for part in value)
    if isinstance(value, CodeType):
        fields = "co_name", "co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts"
        return value.replace(**{field: renamed(getattr(value, field), old) for field in fields})
    return value


@pytest.fixture
def rename(monkeypatch):
    """`rename(module, name)` changes the code that the module's loader gives."""

    def change(module, name):
        spec = inspect.getmodule(pkgutil.resolve_name(module)).__spec__
        code = renamed(spec.loader.get_code(spec.name), name)
        loader = importlib.machinery.SourceFileLoader(spec.name, spec.origin)
        loader.get_code = lambda _: code
        monkeypatch.setattr(spec, "loader", loader)
        names.require.cache_clear()

    return change


@pytest.mark.parametrize("use", names.USES, ids=lambda u: f"{u.function.__name__}-{u.names[0]}")
def test_each_name_is_there_and_its_user_raises_once_it_is_renamed(use, rename, monkeypatch):
    names.require(use.module, use.names)
    for name in use.names:
        rename(use.module, name)
        with pytest.raises(private.Moved, match=f"`{name}` in `{use.module}`.*Upgrade"):
            use.function()
        monkeypatch.undo()


def test_a_module_that_has_moved_is_named():
    with pytest.raises(private.Moved, match="`tensorflow.python.gone`"):
        names.in_tensorflow("gone", "name")(print)()
    names.USES.pop()


def test_a_name_that_only_a_comment_or_a_docstring_keeps_has_gone(tmp_path, monkeypatch):
    (tmp_path / "upstream_sample.py").write_text('def new():\n    """Once old."""  # old\n')
    monkeypatch.syspath_prepend(tmp_path)
    names.require("upstream_sample", ("new",))
    with pytest.raises(private.Moved):
        names.require("upstream_sample", ("old",))


def test_convert_raises_before_it_changes_anything(rename):
    use = next(use for use in names.USES if use.function.__name__ == "become")
    model = keras.Sequential([keras.Input((2,)), norm := keras.layers.BatchNormalization()])
    before = set(vars(norm))
    rename(use.module, use.names[0])
    with pytest.raises(private.Moved, match=use.names[0]):
        sn.convert(model)
    assert type(norm) is keras.layers.BatchNormalization and set(vars(norm)) == before


@pytest.mark.parametrize("name", ["could_possibly_record", "in_save_context", "tapes_paused"])
def test_batch_norm_does_not_train_on_a_guess(name, monkeypatch):
    monkeypatch.delitem(vars(private), name, raising=False)
    monkeypatch.setitem(private.PATHS, name, "tensorflow:moved")
    with pytest.raises(private.Moved):
        sn.SyncBatchNormalization()(tf.ones((2, 1)), training=True)


# Here TensorFlow and Keras really run with other names: we change their source as it is imported.
ON_RENAMED_SOURCES = """
import importlib.machinery, re, sys

OLD = rb"\\b(inner_recompute_grad|py_func_common|save_model_to_hdf5)\\b"
FILES = "custom_gradient.py", "script_ops.py", "legacy_h5_format.py"
Loader = importlib.machinery.SourceFileLoader
get_code = Loader.get_code

def renaming(loader, name):
    if not loader.path.endswith(FILES):
        return get_code(loader, name)
    source = loader.get_data(loader.path)
    return loader.source_to_code(re.sub(OLD, rb"\\1_renamed", source), loader.path)

Loader.get_code = renaming
import pytest, tensorflow as tf, tf_syncnorm as sn
from tf_syncnorm.backends import watchdog

# Unnoticed, this would move the statistics twice under `tf.recompute_grad`.
layer, x = sn.SyncBatchNormalization(), tf.constant([[1.0], [3.0]])
assert layer(x, training=False).shape == x.shape
with pytest.raises(ImportError, match="inner_recompute_grad"), tf.GradientTape():
    tf.recompute_grad(lambda x: layer(x, training=True))(x)
assert layer.moving_mean.numpy() == 0

# The timeout would never fire.
with pytest.raises(ImportError, match="py_func_common"):
    watchdog.shared()

# An `.h5` file would load unconverted.
if not hasattr(tf.keras, "ops"):
    del sys.modules[tf.keras.Model.__module__.split(".")[0] + ".src.saving.legacy.save"].save_model
with pytest.raises(ImportError, match="save_model"):
    sn.convert(tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.BatchNormalization()]))
"""


def test_the_features_fail_on_a_tensorflow_whose_names_really_differ():
    run(PYTHON, "-c", ON_RENAMED_SOURCES)


def quiet_uses(tree):
    """The private names that code uses in a way that does not raise when they have gone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"^_[a-z]\w*$", node.value)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from re.findall(r"^_[a-z]\w*$", node.attr)
        elif isinstance(node, ast.keyword):
            yield from re.findall(r"^_[a-z]\w*$", node.arg or "")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("called_from"):
            yield from (a.value for a in node.args if isinstance(a, ast.Constant))


def checked(tree):
    """The names that the code declares, and those that it hands to a patch, which raises."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.match(r"names\.|patches\.", ast.unparse(node.func)):
            yield from (a.value for a in node.args[1:] if isinstance(a, ast.Constant))


def defined(tree):
    """The members of our own classes."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield ast.unparse(node).removeprefix("self.")


def unchecked(tree, ours):
    known = set(checked(tree))
    # A use may be the start of several names.
    return {
        n for n in quiet_uses(tree) if n not in ours and not any(k.startswith(n) for k in known)
    }


NOT_PRIVATE = {
    *("_as_created", "_restorer", "_tf_syncnorm_prepared"),  # We put these on Keras's objects.
    *("_activation", "_cast"),  # `strip` ends the names of new layers with these.
    "save_to_preset",  # It is public in KerasHub.
}


def test_no_module_uses_a_private_name_quietly_without_a_check():
    folders = "_compat", "backends", "core", "layers", "model_tools"
    paths = [path for folder in folders for path in (ROOT / "tf_syncnorm" / folder).rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    ours = {name for tree in trees.values() for name in defined(tree)} | NOT_PRIVATE
    ours -= {"_trainable"}  # One class annotates it, but it is Keras's.
    missing = {path.name: own for path, tree in trees.items() if (own := unchecked(tree, ours))}
    assert not missing


def test_that_search_finds_each_kind_of_quiet_use():
    source = """
        @names.in_tensorflow("module", "_declared")
        def f(x):
            x._set, x._declared = getattr(x, "_read", None), stack.called_from("caller")
    """
    assert unchecked(ast.parse(textwrap.dedent(source)), ()) == {"_set", "_read", "caller"}
