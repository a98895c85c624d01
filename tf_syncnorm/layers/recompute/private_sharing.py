"""Keeps a block whole that a model calls both in a wrapper and in some other way.

Keras copies a model layer by layer, each from its config, and a wrapper's config holds its block.
So a copy would get two blocks for one. A `.keras` file marks what is shared. `clone_model` is
taught to through its private functions, and all other copies are refused.
"""

import contextlib
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tf_syncnorm._compat import KERAS_3, keras, names, patches, saving
from tf_syncnorm._compat.models import Layer, has_graph
from tf_syncnorm._compat.private import Moved
from tf_syncnorm._compat.versions import KERAS_SOURCE
from tf_syncnorm.layers.recompute.private_checkpoints import Transparent, unwrapped

SPLIT = (
    "'{}' would become two layers, one in a `Recompute` and one elsewhere. Save the model as a "
    "`.keras` file, or make all calls of that block through one `Recompute`."
)


def shared_blocks(model: Layer) -> list[Layer]:
    """The blocks that several of the model's own layers stand for."""
    blocks = list(map(unwrapped, set(model.layers))) if has_graph(model) else []
    return [block for block in blocks if blocks.count(block) > 1]


def in_config_of_sharing_model(wrapper: Layer) -> bool:
    """Whether the model that is asking for the wrapper's config shares its block."""
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    asking = (f.f_locals.get("self") for f in callers if f.f_code.co_name == "get_config")
    model = next((own for own in asking if isinstance(own, keras.Model)), None)
    return unwrapped(wrapper) in shared_blocks(model)


def _check_whole(model: Layer, _: bool) -> None:
    for layer in saving.layers(model):
        if shared := shared_blocks(layer):
            raise ValueError(SPLIT.format(shared[0].name))


def build_unnumbered(block: Layer, /, *args: Any, **kwargs: Any) -> None:
    """Builds `block` by a symbolic call, and then erases Keras's record of that call.

    A config refers to a layer's calls by their numbers, which this extra one would shift.
    """
    block(*args, **kwargs)
    block._inbound_nodes.pop()


def _cloner() -> Callable[[Layer], Layer]:
    """Keras's default `clone_function`, but a wrapper's block is cloned as a layer of the model."""

    clones: dict[int, Any] = {}

    def clone(layer: Any) -> Any:
        if id(layer) not in clones:
            clones[id(layer)] = new(layer)
        return clones[id(layer)]

    def new(layer: Any) -> Any:
        if isinstance(layer, Transparent):
            return layer._around(clone(layer.block))
        if has_graph(layer) and any(map(shared_blocks, saving.layers(layer))):
            return keras.models.clone_model(layer)
        return type(layer).from_config(layer.get_config())

    return clone


def _with_our_default(usual: Any, _: Any, args: Any, kwargs: Any) -> Any:
    given = inspect.signature(usual).bind(*args, **kwargs).arguments
    name = "clone_function" if KERAS_3 else "layer_fn"
    return usual(**given | {name: given.get(name) or _cloner()})


def _numbered_from_zero(usual: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Keras 2 numbers the calls of a nested model from 1, and those of other layers from 0.

    If a `clone_function` wraps such a model, Keras would wait forever for the wrapper's last call.
    """
    for name, layer in (kwargs.get("created_layers") or {}).items():
        links = list(_links_to(name, args[0])) if isinstance(layer, Transparent) else []
        if all(call for _, call, *_ in links):
            for link in links:
                link[1] -= 1
    return usual(*args, **kwargs)


def _links_to(name: str, config: Any) -> Iterator[list[Any]]:
    """A model's config names a tensor as `[layer, call, output, ...]`."""
    if isinstance(config, list) and list(map(type, config[:3])) == [str, int, int]:
        yield from [config] if config[0] == name else []
    if isinstance(config, dict | list | tuple):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _links_to(name, part)


def loaded_once(load: Callable[..., Layer], config: Any, *args: Any, **kwargs: Any) -> Layer:
    """`load(config)`, unless the `.keras` file marks that layer as one that is loaded already.

    Keras 2 writes that mark, but drops it as it reads the config of one of its own classes.
    """
    mark = config.get("shared_object_id") if isinstance(config, dict) else None
    if KERAS_3 or mark is None or not saving.in_keras_file():
        return load(config, *args, **kwargs)
    marks = importlib.import_module(f"{KERAS_SOURCE}.saving.serialization_lib")
    if marks.get_shared_object(mark) is None:
        marks.record_object_after_deserialization(load(config, *args, **kwargs), mark)
    return marks.get_shared_object(mark)


@names.in_keras_2("models.cloning", "created_layers")
@names.in_keras_2("saving.serialization_lib", "shared_object_id")
def keep_shared_blocks_whole() -> None:
    """Patches Keras for the first wrapper. A program that has none clones and saves as ever."""
    saving.before_older_formats(_check_whole)
    if KERAS_3:
        patches.wrap(f"{KERAS_SOURCE}.models.cloning", "_wrap_clone_function", _with_our_default)
        return
    cloning, functional = f"{KERAS_SOURCE}.models.cloning", f"{KERAS_SOURCE}.engine.functional"
    patches.wrap(cloning, "_clone_functional_model", _with_our_default)
    patches.wrap(cloning, "_clone_sequential_model", _with_our_default)
    patches.wrap(functional, "reconstruct_from_config", _numbered_from_zero)
    _patch_loading()


def _patch_loading() -> None:
    patches.wrap(f"{KERAS_SOURCE}.layers", "deserialize", _deserialize)


def _deserialize(load: Any, _: Any, args: Any, kwargs: Any) -> Layer:
    return loaded_once(load, *args, **kwargs)


# A file may name a shared block before it names its wrapper, so this patch cannot wait for the
# first wrapper. If it cannot be made, it is tried again there, and then raises.
if not KERAS_3:
    with contextlib.suppress(Moved):
        _patch_loading()
