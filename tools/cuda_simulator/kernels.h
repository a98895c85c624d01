// Runs the package's CUDA source on a CPU.
#pragma once

#include <functional>
#include <string>

namespace simulator {

// A launch, with its own copy of the arguments. It returns null, or what went wrong.
using Launch = std::function<const char*()>;
// Turns a pointer of the kernel's into one that this process can follow.
using Translate = std::function<void*(const void*)>;

// The address of the kernel of gpu.cu with that name, or null.
void* find_kernel(const std::string& name);

Launch bind(void* kernel, unsigned blocks, unsigned threads, void** arguments,
            const Translate& translate);

}  // namespace simulator
