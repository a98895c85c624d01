// Enough of cuDNN for TensorFlow to plan and launch its convolutions, which then do nothing.
#pragma GCC visibility push(default)
#include <cudnn_graph_v9.h>
#pragma GCC visibility pop

#include "machine.h"

size_t cudnnGetVersion() { return CUDNN_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* value) {
  *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, void** made) {
  static char any;
  *made = &any;
  return CUDNN_STATUS_SUCCESS;
}

// There is one engine, with no knobs, no notes and no workspace.
cudnnStatus_t cudnnBackendGetAttribute(void*, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const bool knobs =
      name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (count) *count = type == CUDNN_TYPE_INT64 || (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !knobs);
  if (room && type == CUDNN_TYPE_INT64) {
    *static_cast<int64_t*>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, void*, void*) {
  simulator::count("convolution");
  return CUDNN_STATUS_SUCCESS;
}
