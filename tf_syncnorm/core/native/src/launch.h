// Queues the kernels of gpu.cu, on the GPU whose context is current. driver.cc does it through
// CUDA, and a test does it on a CPU. Each function returns null, or what went wrong.
#pragma once

#include <string>

#include "host.h"

namespace syncnorm {

// `arguments` points to each of the kernel's arguments, as for cuLaunchKernel.
const char* launch(const std::string& kernel, unsigned blocks, unsigned threads, void** arguments,
                   void* stream);

const char* count_multiprocessors(int& count);

}  // namespace syncnorm
