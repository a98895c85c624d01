// The GPUs' memory, and what else the machine keeps outside its streams.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>

#include "machine.h"

namespace simulator {
namespace {

constexpr int kMostGpus = 8;

// One file, mapped twice. Callers get addresses in the mapping that nobody may touch.
struct Memory {
  char *closed, *open;
  size_t used[kMostGpus] = {};
  std::map<const char*, size_t, std::greater<>> pinned;

  Memory() {
    const size_t bytes = kMemory * kMostGpus;
    const int file = memfd_create("gpus", 0), flags = MAP_SHARED | MAP_NORESERVE;
    if (ftruncate(file, bytes)) std::abort();
    closed = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, flags, file, 0));
    open = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0));
  }
};

// It is made at first use, so that processes that fork before then share none of it.
Memory& memory() {
  static Memory& made = *new Memory;
  return made;
}

Mutex mutex;
auto& counts = *new std::map<std::string, long>;

}  // namespace

thread_local CUcontext current;

int setting(const char* name, int otherwise) {
  const char* value = getenv((std::string("CUDA_SIMULATOR_") + name).c_str());
  return value ? atoi(value) : otherwise;
}

int gpus() { return std::min(setting("GPUS", 2), kMostGpus); }

CUcontext context_of(int device) {
  static CUctx_st contexts[kMostGpus] = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};
  return contexts + device;
}

void count(const std::string& what) {
  const std::lock_guard<Mutex> lock(mutex);
  ++counts[what];
}

// Gives the counts as lines of a number and a name, and starts them again.
EXPORT const char* simulator_take_counts() {
  static std::string lines;
  const std::lock_guard<Mutex> lock(mutex);
  lines.clear();
  for (const auto& [what, number] : counts) lines += std::to_string(number) + " " + what + "\n";
  counts.clear();
  return lines.c_str();
}

CUresult refuse(CUresult code, const std::string& why) {
  std::fprintf(stderr, "The simulated CUDA driver refuses a call: %s\n", why.c_str());
  return code;
}

// Nothing is ever freed. TensorFlow keeps its own pool.
CUdeviceptr allocate(int device, size_t bytes, size_t alignment) {
  const std::lock_guard<Mutex> lock(mutex);
  size_t& used = memory().used[device];
  const size_t start = (used + alignment - 1) / alignment * alignment;
  if (start + bytes > kMemory) return 0;
  used = start + bytes;
  return CUdeviceptr(memory().closed + device * kMemory + start);
}

void* allocate_pinned(size_t bytes) {
  void* made = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (made == MAP_FAILED) return nullptr;
  const std::lock_guard<Mutex> lock(mutex);
  memory().pinned[static_cast<char*>(made)] = bytes;
  return made;
}

bool is_pinned(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  const std::lock_guard<Mutex> lock(mutex);
  const auto below = memory().pinned.lower_bound(address);
  return below != memory().pinned.end() && address < below->first + below->second;
}

int device_of(const void* pointer) {
  const size_t offset = uintptr_t(pointer) - uintptr_t(memory().closed);
  return offset < kMemory * kMostGpus ? int(offset / kMemory) : kHost;
}

void* readable(const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  return device_of(pointer) == kHost ? address : memory().open + (address - memory().closed);
}

}  // namespace simulator
