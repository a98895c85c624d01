// The functions of libcudart that TensorFlow calls. They launch its own kernels, which do nothing.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "machine.h"

using namespace simulator;

namespace {

int attribute(CUdevice_attribute which) {
  int value;
  cuDeviceGetAttribute(&value, which, 0);
  return value;
}

cudaError_t from(CUresult code) { return cudaError_t(code); }

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) { return from(cuDeviceGetCount(count)); }
cudaError_t cudaSetDevice(int device) { return from(cuCtxSetCurrent(context_of(device))); }
cudaError_t cudaDriverGetVersion(int* version) { return from(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
const char* cudaGetErrorString(cudaError_t) { return "an error of the simulated runtime"; }

cudaError_t cudaGetDevice(int* device) {
  *device = current ? current->device : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return from(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  return from(cuDeviceGetAttribute(value, CUdevice_attribute(which), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int device) {
  *found = {};
  found->totalGlobalMem = kMemory;
#define FIELD(field, name) found->field = attribute(CU_DEVICE_ATTRIBUTE_##name)
  FIELD(major, COMPUTE_CAPABILITY_MAJOR);
  FIELD(minor, COMPUTE_CAPABILITY_MINOR);
  FIELD(multiProcessorCount, MULTIPROCESSOR_COUNT);
  FIELD(warpSize, WARP_SIZE);
  FIELD(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
  FIELD(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
  FIELD(maxGridSize[0], MAX_GRID_DIM_X);
  FIELD(maxGridSize[1], MAX_GRID_DIM_Y);
  FIELD(maxGridSize[2], MAX_GRID_DIM_Z);
  FIELD(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
  FIELD(regsPerBlock, MAX_REGISTERS_PER_BLOCK);
  FIELD(l2CacheSize, L2_CACHE_SIZE);
  return from(cuDeviceGetName(found->name, sizeof found->name, device));
}

cudaError_t cudaMemcpyAsync(void* to, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const CUdeviceptr device_to = CUdeviceptr(to), device_source = CUdeviceptr(source);
  if (device_of(to) == kHost) return from(cuMemcpyDtoHAsync(to, device_source, bytes, stream));
  if (device_of(source) == kHost) return from(cuMemcpyHtoDAsync(device_to, source, bytes, stream));
  return from(cuMemcpyDtoDAsync(device_to, device_source, bytes, stream));
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return from(cuMemsetD8Async(CUdeviceptr(to), value, bytes, stream));
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  count("TensorFlow's kernel");
  return cudaSuccess;
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void*) {
  *function = new CUfunc_st{};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// What nvcc makes of a file of kernels calls this.
EXPORT void** __cudaRegisterFatBinary(void*) { return new void*; }
