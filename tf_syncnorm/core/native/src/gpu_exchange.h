// The interface between the op of the GPUs' exchange (gpu_exchange_op.h) and its CUDA calls
// (gpu_exchange.cc), which lets those be compiled and tested without TensorFlow.
#pragma once

#include "gpu.h"

namespace syncnorm {

// One message of a group of GPUs. Nothing here waits for a GPU, and each call returns null or what
// went wrong. To delete a message that was not delivered cancels it.
struct GpuMessage {
  // Queues the copy of a GPU's row to the host. That GPU's context must be current, and the memory
  // of `rows` must stay allocated until `deliver` returns. `delay_ms` is for trials: it holds this
  // GPU back before it reads the table.
  virtual const char* send(int rank, const ExchangeRows& rows, void* stream, int delay_ms) = 0;
  // Once all have sent: queues on each GPU the wait for the others, and the sum of the rows.
  virtual const char* deliver() = 0;
  virtual ~GpuMessage() = default;
};

// A `group` names the same `size` streams, in the same order, for as long as the process lives.
typedef GpuMessage* OpenGpuMessage(const char* group, int size);

}  // namespace syncnorm
