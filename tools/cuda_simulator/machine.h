// The simulated machine: its GPUs' memory, and their streams.
//
// A stream is a queue, and its work runs as late as it may: only while a host waits. The streams
// then take turns in a seeded random order, of which CUDA promises nothing but the waits for
// events. So a missing wait, or a buffer that is used again too early, gives a wrong value.
#pragma once

#include <cuda.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <string>
#include <thread>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct CUctx_st {
  int device;
};

struct CUfunc_st {
  int device;
  std::string name;
  void* kernel;  // Null for one of TensorFlow's own, which do nothing.
};

namespace simulator {

struct Work {
  std::function<void()> run;    // It may be empty.
  std::function<bool()> ready;  // If it is given, the stream stands still until this holds.
};

}  // namespace simulator

struct CUstream_st {
  int device;
  std::deque<simulator::Work> queue;
  long queued = 0, finished = 0;
};

namespace simulator {

// Hosts often call at the same moment. To sleep for a lock would cost far more than the call.
struct Mutex {
  std::atomic_flag taken = ATOMIC_FLAG_INIT;
  void lock() {
    for (int tries = 0; taken.test_and_set(std::memory_order_acquire); ++tries) {
      if (tries > 1000) std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  void unlock() { taken.clear(std::memory_order_release); }
};

constexpr size_t kMemory = 4ull << 30;  // Of each GPU.
constexpr int kHost = -1;

// A number from the environment variable CUDA_SIMULATOR_`name`.
int setting(const char* name, int otherwise);
int gpus();

CUcontext context_of(int device);
extern thread_local CUcontext current;

// Adds to a count that Python reads.
void count(const std::string& what);
// Prints what a caller did wrong, and returns `code`.
CUresult refuse(CUresult code, const std::string& why);

// A device's address cannot be read by the host: to try is a segmentation fault.
CUdeviceptr allocate(int device, size_t bytes, size_t alignment);
void* allocate_pinned(size_t bytes);
bool is_pinned(const void* pointer);
int device_of(const void* pointer);  // Or kHost.
void* readable(const void* pointer);

// The place on a stream behind all that was queued there when it was taken.
struct Mark {
  CUstream stream = nullptr;
  long position = 0;
  bool reached() const { return !stream || stream->finished >= position; }
};

CUstream new_stream(int device);
// The stream itself, or for null the current context's default one.
CUstream or_default(CUstream stream);
Mark enqueue(CUstream stream, Work work);
void enqueue_host_function(CUstream stream, std::function<void()> function);
// Run work until `mark` is reached. `poll` gives up, and returns false, if no more work can run.
bool poll(Mark mark);
void wait(Mark mark);
void wait_for_device(int device);

// What a kernel's fault leaves behind: every later wait fails with it.
CUresult sticky_error();
void set_sticky_error(CUresult code);

}  // namespace simulator
