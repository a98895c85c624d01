// The functions of libcuda that TensorFlow and the package call. cuda.h checks their signatures,
// and gives some of them a suffix such as _v2.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "kernels.h"
#include "machine.h"

using namespace simulator;

struct CUevent_st {
  int device;
  Mark mark = {};  // Of its latest record.
  bool counted = true;
};

struct CUmod_st {
  int device;
};

namespace {

constexpr CUresult kOk = CUDA_SUCCESS;

enum Kernels { kRun, kSkip, kFault };
std::atomic<int> kernels{kRun};
std::atomic<bool> pinning_fails;

template <class T, class Value>
CUresult give(T* place, Value value) {
  *place = T(value);
  return kOk;
}

void* address(CUdeviceptr pointer) { return reinterpret_cast<void*>(pointer); }

CUresult check_stream(CUstream& stream) {
  if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  stream = or_default(stream);
  if (stream->device == current->device) return kOk;
  return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is not of the current context");
}

CUresult finish(CUresult queued, CUstream stream) {
  return queued ? queued : cuStreamSynchronize(stream);
}

// As in CUDA, pageable memory is read before the call returns, and a copy into it is awaited.
CUresult copy(const char* kind, void* to, const void* from, size_t bytes, CUstream stream) {
  stream = or_default(stream);
  count(kind);
  const auto pageable = [](const void* p) { return device_of(p) == kHost && !is_pinned(p); };
  std::shared_ptr<std::string> staged;
  if (pageable(from)) staged = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  const auto run = [=] { memmove(readable(to), staged ? staged->data() : readable(from), bytes); };
  enqueue(stream, {run, nullptr});
  return pageable(to) ? cuStreamSynchronize(stream) : kOk;
}

CUresult check_copy(const void* host, CUdeviceptr device, size_t bytes, CUstream& stream) {
  if (CUresult code = check_stream(stream)) return code;
  if (!bytes || (device_of(host) == kHost && device_of(address(device)) == stream->device))
    return kOk;
  return refuse(CUDA_ERROR_INVALID_VALUE, "a copy is not between the host and its stream's GPU");
}

template <class T>
CUresult fill(CUdeviceptr to, T value, size_t size, CUstream stream) {
  T* first = static_cast<T*>(readable(address(to)));
  enqueue(or_default(stream), {[=] { std::fill_n(first, size, value); }, nullptr});
  return kOk;
}

// However often the host asks about one record of an event, that is one wait.
void count_wait(CUevent event) {
  if (!std::exchange(event->counted, true)) count("wait");
}

}  // namespace

EXPORT void simulator_set_kernels(int mode) { kernels = mode; }
EXPORT void simulator_fail_next_pinning() { pinning_fails = true; }

// Devices and contexts

CUresult cuDriverGetVersion(int* version) { return give(version, 12090); }
CUresult cuDeviceGetCount(int* count) { return give(count, gpus()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, kMemory); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return give(can, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Simulated GPU");
  return kOk;
}

CUresult cuDeviceGetPCIBusId(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "0000:0%d:00.0", device + 1);
  return kOk;
}

// Those of an H100. All others are 0.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
#define HAS(name, number)          \
  case CU_DEVICE_ATTRIBUTE_##name: \
    return give(value, number);
  switch (attribute) {
    HAS(COMPUTE_CAPABILITY_MAJOR, 9)
    HAS(MULTIPROCESSOR_COUNT, 132)
    HAS(WARP_SIZE, 32)
    HAS(MAX_THREADS_PER_BLOCK, 1024)
    HAS(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
    HAS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32)
    HAS(MAX_BLOCK_DIM_X, 1024)
    HAS(MAX_BLOCK_DIM_Y, 1024)
    HAS(MAX_BLOCK_DIM_Z, 64)
    HAS(MAX_GRID_DIM_X, INT32_MAX)
    HAS(MAX_GRID_DIM_Y, 65535)
    HAS(MAX_GRID_DIM_Z, 65535)
    HAS(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10)
    HAS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10)
    HAS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10)
    HAS(MAX_REGISTERS_PER_BLOCK, 65536)
    HAS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536)
    HAS(CLOCK_RATE, 1980000)
    HAS(MEMORY_CLOCK_RATE, 2619000)
    HAS(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    HAS(L2_CACHE_SIZE, 50 << 20)
    HAS(UNIFIED_ADDRESSING, 1)
    HAS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
    default:
      return give(value, 0);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, context_of(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return give(flags, 0), give(active, 0);
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return current ? give(device, current->device) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return give(least, 0), give(greatest, -5);
}

CUresult cuCtxSynchronize() {
  count("wait"), wait_for_device(current->device);
  return sticky_error();
}

CUresult cuGetErrorName(CUresult code, const char** name) {
#define NAMED(error) \
  {                  \
    error, #error    \
  }
  static const std::map<CUresult, const char*> names = {
      NAMED(CUDA_ERROR_INVALID_VALUE),  NAMED(CUDA_ERROR_INVALID_CONTEXT),
      NAMED(CUDA_ERROR_INVALID_HANDLE), NAMED(CUDA_ERROR_ILLEGAL_ADDRESS),
      NAMED(CUDA_ERROR_OUT_OF_MEMORY),  NAMED(CUDA_ERROR_NOT_FOUND)};
  return names.count(code) ? give(name, names.at(code)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char** text) { return cuGetErrorName(code, text); }

// Memory

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return give(free, kMemory), give(total, kMemory);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return (*pointer = allocate(current->device, bytes, 256)) ? kOk : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return (*pointer = allocate(current->device, bytes, 2 << 20)) ? kOk : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  static std::atomic<int> made;
  return give(handle, ++made);
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(bytes, 2 << 20);
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  count("pinned allocation");
  if (pinning_fails.exchange(false)) return CUDA_ERROR_OUT_OF_MEMORY;
  return (*pointer = allocate_pinned(bytes)) ? kOk : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  const int device = device_of(address(pointer));
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return give(static_cast<CUcontext*>(value), context_of(std::max(device, 0)));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(static_cast<int*>(value), device);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(static_cast<int*>(value),
                  device == kHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (CUresult code = check_copy(to, from, bytes, stream)) return code;
  return copy("copy to the host", to, address(from), bytes, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  if (CUresult code = check_copy(from, to, bytes, stream)) return code;
  return copy("copy to a GPU", address(to), from, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const bool within = device_of(address(to)) == device_of(address(from));
  const char* kind = within ? "copy within a GPU" : "copy between GPUs";
  return copy(kind, address(to), address(from), bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return finish(cuMemcpyDtoHAsync(to, from, bytes, nullptr), nullptr);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return finish(cuMemcpyHtoDAsync(to, from, bytes, nullptr), nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return fill(to, value, size, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t size, CUstream stream) {
  return fill(to, value, size, stream);
}

// Streams and events

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, new_stream(current->device));
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return give(context, context_of(or_default(stream)->device));
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

// TensorFlow asks only to learn of an error.
CUresult cuStreamQuery(CUstream) { return sticky_error() ? sticky_error() : CUDA_ERROR_NOT_READY; }

CUresult cuStreamSynchronize(CUstream stream) {
  count("wait"), wait(enqueue(or_default(stream), {}));
  return sticky_error();
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return give(event, new CUevent_st{current->device});
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  stream = or_default(stream);
  if (event->device != stream->device) {
    return refuse(CUDA_ERROR_INVALID_HANDLE, "an event is recorded on a stream of another GPU");
  }
  event->mark = enqueue(stream, {});
  event->counted = false;
  return kOk;
}

// The wait is for the latest record at the time of this call. Without one, it does nothing.
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  enqueue(or_default(stream), {nullptr, [mark = event->mark] { return mark.reached(); }});
  return kOk;
}

CUresult cuEventQuery(CUevent event) {
  count_wait(event);
  return poll(event->mark) ? sticky_error() : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  count_wait(event), wait(event->mark);
  return sticky_error();
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  count("wait"), enqueue_host_function(or_default(stream), [=] { function(argument); });
  return kOk;
}

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  count("module");
  return give(module, new CUmod_st{current->device});
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return give(function, new CUfunc_st{module->device, name, find_kernel(name)});
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void** arguments, void** extra) {
  if (!function->kernel) return count("TensorFlow's kernel"), kOk;
  const std::string& name = function->name;
  if (!stream) return refuse(CUDA_ERROR_INVALID_HANDLE, name + " is on the default stream");
  if (CUresult code = check_stream(stream)) return code;
  if (function->device != stream->device) {
    return refuse(CUDA_ERROR_INVALID_HANDLE, name + " was loaded in another context");
  }
  if (!blocks || blocks_y * blocks_z * threads_y * threads_z != 1 || shared || extra) {
    return refuse(CUDA_ERROR_INVALID_VALUE, name + " has an empty or unsupported grid");
  }
  bool foreign = false;
  const Launch launch = bind(function->kernel, blocks, threads, arguments, [&](const void* p) {
    foreign |= device_of(p) != stream->device;
    return readable(p);
  });
  if (foreign) return refuse(CUDA_ERROR_ILLEGAL_ADDRESS, name + " has a pointer outside its GPU");
  count(name);
  const int mode = kernels;
  if (mode == kSkip) return kOk;
  const auto run = [launch, mode] {
    const char* error = mode == kFault ? "it was told to fault" : launch();
    if (error) set_sticky_error(refuse(CUDA_ERROR_ILLEGAL_ADDRESS, error));
  };
  enqueue(stream, {run, nullptr});
  return kOk;
}
