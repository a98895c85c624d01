// Between the op of the GPUs' exchange and its CUDA calls, which thus compile without TensorFlow.
#pragma once

#include "gpu.h"

namespace syncnorm {

// One message of a group of GPUs. Nothing here waits for a GPU, and each call returns null or what
// went wrong. To delete a message that was not delivered cancels it.
struct GpuMessage {
  // Queues the copy of a GPU's row to the host. Its context must be current. The memory of `rows`
  // must stay until `deliver` returns. A `delay` holds the GPU back before it reads the table.
  virtual const char* send(int rank, const ExchangeRows& rows, void* stream, int delay_ms) = 0;
  // Once all have sent: queues on each GPU the wait for the others, and the sum of the rows.
  virtual const char* deliver() = 0;
  virtual ~GpuMessage() = default;
};

// A `group` names the same `size` streams, in the same order, for as long as the process lives.
typedef GpuMessage* OpenGpuMessage(const char* group, int size);

}  // namespace syncnorm
