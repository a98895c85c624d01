// The interface between the ops (ops.cc) and the kernels of a device (cpu.cc, gpu.cc). TensorFlow's
// headers take most of the build's time, and tests run the kernels without TensorFlow. So the
// kernels are libraries of their own, which reach TensorFlow only through `Host`.
#pragma once

#include "norm.h"

namespace syncnorm {

struct Host {
  // Memory on the device that lasts for this step, or null if there is none left.
  virtual void* scratch(Index bytes) = 0;
  // On a CPU: calls `work(state, task)` for each task below `tasks`, perhaps on several threads,
  // and returns when all are done. `cost` is about the number of elements in one task.
  virtual void parallel_for(Index tasks, Index cost, void (*work)(void*, Index), void* state) = 0;
  // On a GPU: the CUDA stream.
  virtual void* stream() = 0;

 protected:
  ~Host() = default;
};

// Runs one step on `count` maps. Each library of kernels exports one such function, `syncnorm_run`.
// It returns null, or what went wrong.
typedef const char* RunStep(Step step, Norm& norm, Map* maps, int count, Host& host);

}  // namespace syncnorm

#define EXPORT extern "C" __attribute__((visibility("default")))
