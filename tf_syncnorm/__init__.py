"""Keras normalisation layers for training on many devices."""

from tf_syncnorm import _compat, _stored, ops  # noqa: F401 (_compat checks the versions first)
from tf_syncnorm.backends import Communicator, register_backend
from tf_syncnorm.layers.batch_norm import BatchNormalization as SyncBatchNormalization
from tf_syncnorm.layers.factory import create
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.model_tools.check import check
from tf_syncnorm.model_tools.convert import convert
from tf_syncnorm.model_tools.fuse import fuse
from tf_syncnorm.model_tools.prepare import prepare
from tf_syncnorm.model_tools.profile import profile
from tf_syncnorm.model_tools.recalibrate import recalibrate
from tf_syncnorm.model_tools.recalibrate.callback import Recalibrate
from tf_syncnorm.model_tools.strip import strip

__version__ = "0.4.0"

__all__ = [
    "Communicator",
    "GroupNormalization",
    "Parallel",
    "Recalibrate",
    "Recompute",
    "SyncBatchNormalization",
    "check",
    "convert",
    "create",
    "fuse",
    "ops",
    "prepare",
    "profile",
    "recalibrate",
    "register_backend",
    "strip",
]
