"""Checks the private names whose loss would otherwise go unnoticed.

To read an attribute that has been renamed raises an error by itself. Other uses of a private name
do not. A search of the stack for a function finds nothing, `getattr` gives its default, and an
assignment sets an attribute that nobody reads. Our code would go on with a wrong answer.

So a function that uses a name in such a way says which upstream module it comes from:

    @names.in_tensorflow("ops.custom_gradient", "inner_recompute_grad")
    def recomputing() -> bool: ...

Before its first call, we look for the name in that module's code, and raise `Moved` if it is not
there. That notices a name that has gone. Only the tests notice one that has changed its meaning.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar, cast

from tf_syncnorm._compat.private import Moved
from tf_syncnorm._compat.versions import KERAS_3, KERAS_SOURCE, KERAS_VERSION

Function = TypeVar("Function", bound=Callable[..., Any])


class Use(NamedTuple):
    """`function` is right only while the code of `module` has each of `names`."""

    function: Callable[..., Any]
    module: str
    names: tuple[str, ...]


# Every use in the modules that have been imported, for the test that renames each name.
USES: list[Use] = []


def in_tensorflow(module: str, *names: str) -> Callable[[Function], Function]:
    """`module` lies below `tensorflow.python`."""
    return _checking(f"tensorflow.python.{module}", names, applies=True)


def in_keras_3(module: str, *names: str, since: int = 0) -> Callable[[Function], Function]:
    """`module` lies below `keras.src`. Keras has had the names `since` that minor version."""
    return _checking(f"{KERAS_SOURCE}.{module}", names, applies=[3, since] <= KERAS_VERSION)


def in_keras_2(module: str, *names: str) -> Callable[[Function], Function]:
    return _checking(f"{KERAS_SOURCE}.{module}", names, applies=not KERAS_3)


def _checking(module: str, names: tuple[str, ...], applies: bool) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        if not applies:
            return function

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            require(module, names)
            return function(*args, **kwargs)

        USES.append(Use(checked, module, names))
        return cast(Function, checked)

    return decorate


def require_all(package: str) -> None:
    """Checks the uses in one of our packages now, for a tool that must not fail half-way."""
    for use in USES:
        if use.function.__module__.startswith(package):
            require(use.module, use.names)


@functools.cache
def require(module: str, names: tuple[str, ...]) -> None:
    """Raises unless `module` has each name as an identifier or as a string.

    A name with spaces is a phrase of an error's text. The form "module:object" stands for the
    module that defines the object, for those that lie in different places in different versions.
    """
    try:
        spec: Any = getattr(inspect.getmodule(pkgutil.resolve_name(module)), "__spec__", None)
        # The compiled code has no comments, in which an old name might live on.
        words = set(_words(spec.loader.get_code(spec.name)))
    except (ImportError, AttributeError) as error:
        raise Moved.of(module) from error
    for name in names:
        if name not in words and not (" " in name and any(name in word for word in words)):
            raise Moved.of(f"{name}` in `{module}")


def _words(value: Any) -> Iterator[str]:
    """The identifiers and the strings in compiled code, with those of all functions inside it."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        variables = value.co_varnames, value.co_cellvars
        yield from _words((value.co_name, value.co_names, *variables, value.co_consts))
    elif isinstance(value, tuple | frozenset):
        for part in value:
            yield from _words(part)
