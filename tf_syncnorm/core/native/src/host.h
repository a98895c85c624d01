// Between the ops and a device's kernels, which thus compile without TensorFlow's headers.
#pragma once

#include "norm.h"

namespace syncnorm {

struct Host {
  // Memory on the device that lasts for this step, or null if there is none left.
  virtual void* scratch(Index bytes) = 0;
  // On a CPU: calls `work(state, task)` for each task, which is work for about `cost` elements.
  virtual void parallel_for(Index tasks, Index cost, void (*work)(void*, Index), void* state) = 0;
  // On a GPU: the CUDA stream.
  virtual void* stream() = 0;

 protected:
  ~Host() = default;
};

// Each library of kernels exports one such function. It returns null, or what went wrong.
typedef const char* RunStep(Step step, Norm& norm, Map* maps, int count, Host& host);

}  // namespace syncnorm

#define EXPORT extern "C" __attribute__((visibility("default")))
