// What else TensorFlow calls, and needs nothing from. It reports a function that is missing here as
// an error of that call.
#include <cstdio>

#include "machine.h"

#define SUCCEEDS(name)                    \
  EXPORT int succeed_##name() asm(#name); \
  int succeed_##name() { return 0; }

// clang-format off
SUCCEEDS(cuInit) SUCCEEDS(cuCtxEnablePeerAccess) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemSetAccess)

SUCCEEDS(cuMemFree_v2) SUCCEEDS(cuMemFreeHost) SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuModuleUnload)

SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(__cudaRegisterFunction) SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary)

SUCCEEDS(ncclGroupStart) SUCCEEDS(ncclGroupEnd) SUCCEEDS(ncclCommAbort) SUCCEEDS(ncclCommDestroy)
SUCCEEDS(cublasCreate_v2) SUCCEEDS(cublasLtCreate) SUCCEEDS(cublasGetVersion_v2)
SUCCEEDS(nvmlInit_v2)

SUCCEEDS(cudnnCreate) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnGraphVersionCheck)
SUCCEEDS(cudnnOpsVersionCheck) SUCCEEDS(cudnnBackendSetAttribute) SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
    // clang-format on

    // NVRTC asks for the driver's private functions, and does without them.
    EXPORT CUresult refuse_export_table() asm("cuGetExportTable");
CUresult refuse_export_table() { return CUDA_ERROR_NOT_SUPPORTED; }

EXPORT const char* nvmlErrorString(int) { return "the simulator has no NVML"; }

EXPORT int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  std::snprintf(version, size, "575.0.0");
  return 0;
}
