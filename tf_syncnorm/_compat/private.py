"""The private functions and classes that the package uses, each found when it is first needed.

So if one that only training needs has moved, importing, loading and inference still work.
"""

import pkgutil
from typing import Any

_TF = "tensorflow.python"
PATHS = {
    "in_stateless_scope": "keras.src.backend.common.stateless_scope:in_stateless_scope",
    "MirroredReplicaThread": f"{_TF}.distribute.mirrored_run:_MirroredReplicaThread",
    "RequestedStop": f"{_TF}.distribute.mirrored_run:_RequestedStop",
    "eager_context": f"{_TF}.eager.context:context",
    "eager_mode": f"{_TF}.eager.context:eager_mode",
    "get_server_def": f"{_TF}.eager.context:get_server_def",
    "op_gradient": f"{_TF}.eager.backprop:_gradient_function",
    "execute": f"{_TF}.eager.execute",
    "pack_tangents": f"{_TF}.eager.forwardprop_util:pack_tangents",
    "FirstOrderGradient": f"{_TF}.eager.polymorphic_function.concrete_function:_FirstOrderTapeGradientFunctions",  # noqa: E501
    "should_record_backprop": f"{_TF}.eager.record:should_record_backprop",
    "could_possibly_record": f"{_TF}.eager.record:could_possibly_record",
    "record_operation_backprop_only": f"{_TF}.eager.record:record_operation_backprop_only",
    "record_operation_forwardprop_only": f"{_TF}.eager.record:record_operation_forwardprop_only",
    "stop_recording": f"{_TF}.eager.record:stop_recording",
    "tapes_paused": f"{_TF}.pywrap_tfe:TFE_Py_TapeSetIsStopped",
    "resume_tapes": f"{_TF}.pywrap_tfe:TFE_Py_TapeSetRestartOnThread",
    "pause_tapes": f"{_TF}.pywrap_tfe:TFE_Py_TapeSetStopOnThread",
    "delete_trace": f"{_TF}.pywrap_tfe:TFE_Py_TapeSetDeleteTrace",
    "register_resolver": f"{_TF}.framework.auto_control_deps:register_acd_resource_resolver",
    "add_op_callback": f"{_TF}.framework.op_callbacks:add_op_callback",
    "remove_op_callback": f"{_TF}.framework.op_callbacks:remove_op_callback",
    "op_definition": f"{_TF}.framework.op_def_registry:get",
    "get_gradient_function": f"{_TF}.framework.ops:get_gradient_function",
    "smart_constant_value": f"{_TF}.framework.smart_cond:smart_constant_value",
    "get_func_graph": f"{_TF}.ops.control_flow_util_v2:get_func_graph",
    "LoopGradientGraph": f"{_TF}.ops.while_v2:_WhileBodyGradFuncGraph",
    "pfor_converter_registry": f"{_TF}.ops.parallel_for.pfor:_pfor_converter_registry",
    "wrap_stacked": f"{_TF}.ops.parallel_for.pfor:wrap",
    "ResourceVariable": f"{_TF}.ops.resource_variable_ops:ResourceVariable",
    "variable_accessed": f"{_TF}.ops.resource_variable_ops:variable_accessed",
    "in_save_context": f"{_TF}.saved_model.save_context:in_save_context",
    "optimization_barrier": "tensorflow.compiler.tf2xla.ops.gen_xla_ops:xla_optimization_barrier",
    "get_enclosing_xla_context": "tensorflow:__internal__.get_enclosing_xla_context",
}


class Moved(ImportError):
    """A private part of TensorFlow or Keras is not where it was."""

    @classmethod
    def of(cls, part: str) -> "Moved":
        return cls(
            f"tf_syncnorm needs `{part}`, which has moved. Upgrade tf_syncnorm, or install an "
            "older TensorFlow or Keras."
        )


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, pkgutil.resolve_name(PATHS[name]))
    except (ImportError, AttributeError) as error:
        raise Moved.of(PATHS[name]) from error
