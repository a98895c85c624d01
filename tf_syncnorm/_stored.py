"""What the files of earlier releases need, in order to open. `tests/released` holds such files.

A pickle names the module of each class and function in it. These names must stay where they are:
`layers.batch_norm.BatchNormalization`, `layers.group_norm.GroupNormalization`,
`layers.parallel.Parallel`, `backends.identity.Identity`, `_blank` and `derive` in
`model_tools.convert.derived`, and the two mixins that are imported here. Those that have moved
are below.

One migration needs a private API, and so is `layers.private_checkpoints`.
"""

import sys
import types
from functools import partial
from typing import Any

from tf_syncnorm._compat import KERAS_3
from tf_syncnorm.backends.identity import Identity
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.model_tools.check.report import CheckReport, CheckRow
from tf_syncnorm.model_tools.convert.configs import ConvertedModel
from tf_syncnorm.model_tools.convert.derived import _blank, derive
from tf_syncnorm.model_tools.convert.subclasses import ConvertedSubclass
from tf_syncnorm.model_tools.profile.report import ProfileReport, ProfileRow

MOVED = {
    "_compat.derived._blank": _blank,
    "_compat.derived.derive": derive,
    "batch_norm.BatchNormalization": BatchNormalization,
    "group_norm.GroupNormalization": GroupNormalization,
    "model_tools.check.report.Report": CheckReport,
    "model_tools.check.report.Row": CheckRow,
    "model_tools.profile.Report": ProfileReport,
    "model_tools.profile.Row": ProfileRow,
    "model_tools.makers.remembering": partial(derive, ConvertedModel),
    "model_tools.subclasses.synchronised": partial(derive, ConvertedSubclass),
}

for _path, _value in MOVED.items():
    _module, _, _name = f"tf_syncnorm.{_path}".rpartition(".")
    setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _value)


def _unpickle(layer: Any, state: dict[str, Any]) -> None:
    """Keras 2 pickles a layer's attributes, and release 0.1.0 did not have these."""
    if "_identity" not in state:
        state = {"_identity": Identity(state["_name"]), "frozen_statistics": False, **state}
    _set_state(layer, state)


if not KERAS_3:
    _set_state = BatchNormalization.__setstate__
    BatchNormalization.__setstate__ = _unpickle  # type: ignore[method-assign, assignment]
