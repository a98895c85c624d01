// Loads the compiled kernels on each GPU, and launches them.
#include "driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "launch.h"

namespace syncnorm {
namespace {

// From CUdevice_attribute in cuda.h.
constexpr int kMultiprocessors = 16, kMajor = 75, kMinor = 76;

struct Module {
  void* handle = nullptr;
  std::unordered_map<std::string, void*> kernels;
};

// Each GPU's ops launch from threads of their own, so this guards both maps.
std::mutex mutex;
std::map<int, std::string> images;  // By compute capability.
std::map<void*, Module> modules;    // By context.

const char* read_attribute(int attribute, int& value) {
  int device;
  DRIVER(cuCtxGetDevice, &device);
  DRIVER(cuDeviceGetAttribute, &value, attribute, device);
  return nullptr;
}

const char* load(Module& module) {
  int major, minor;
  if (const char* error = read_attribute(kMajor, major)) return error;
  if (const char* error = read_attribute(kMinor, minor)) return error;
  const auto image = images.find(10 * major + minor);
  if (image == images.end()) return "they are not compiled for this kind of GPU";
  DRIVER(cuModuleLoadData, &module.handle, image->second.c_str());
  return nullptr;
}

// A module belongs to one context, so each GPU loads its own at its first launch. TensorFlow has
// made the context of the op's device the current one.
const char* find(const std::string& name, void*& kernel) {
  void* context;
  DRIVER(cuCtxGetCurrent, &context);
  const std::lock_guard<std::mutex> lock(mutex);
  Module& module = modules[context];
  if (const char* error = module.handle ? nullptr : load(module)) return error;
  void*& known = module.kernels[name];
  if (!known) DRIVER(cuModuleGetFunction, &known, module.handle, name.c_str());
  kernel = known;
  return nullptr;
}

}  // namespace

void* driver_function(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

const char* driver_error(const char* name, int code) {
  static std::mutex own;
  static std::set<std::string> texts;
  const auto describe =
      reinterpret_cast<int (*)(int, const char**)>(driver_function("cuGetErrorName"));
  if (!describe) return "libcuda.so.1 is missing";
  const char* known;
  const std::string error = describe(code, &known) ? "error " + std::to_string(code) : known;
  const std::lock_guard<std::mutex> lock(own);
  return texts.insert(name + (" gave " + error)).first->c_str();
}

const char* launch(const std::string& name, unsigned blocks, unsigned threads, void** arguments,
                   void* stream) {
  void *kernel, **extra = nullptr;
  if (const char* error = find(name, kernel)) return error;
  DRIVER(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra);
  return nullptr;
}

const char* count_multiprocessors(int& count) { return read_attribute(kMultiprocessors, count); }

// library.py calls this with what NVRTC has made of gpu.cu, for a compute capability such as 90.
EXPORT void syncnorm_add_image(int capability, const char* image, Index size) {
  const std::lock_guard<std::mutex> lock(mutex);
  images[capability].assign(image, size);
}

}  // namespace syncnorm
