// Calls the CUDA driver, which is found as the program runs, so that to build needs no toolkit.
#pragma once

namespace syncnorm {

// The address of a function of the driver, or null.
void* driver_function(const char* name);
// Such as "cuEventRecord gave CUDA_ERROR_INVALID_HANDLE". The text lasts as long as the process.
const char* driver_error(const char* name, int code);

template <class... Arguments>
const char* call_driver(const char* name, void* function, Arguments... arguments) {
  constexpr int kNotFound = 500;  // CUDA_ERROR_NOT_FOUND
  const auto typed = reinterpret_cast<int (*)(Arguments...)>(function);
  const int code = typed ? typed(arguments...) : kNotFound;
  return code ? driver_error(name, code) : nullptr;
}

}  // namespace syncnorm

// Calls a function of the driver, and returns from the caller with the error's text if it fails.
// No prototype converts the arguments, so each must have the size that cuda.h gives it.
#define DRIVER(name, ...)                                                            \
  do {                                                                               \
    static void* function = driver_function(#name);                                  \
    if (const char* error = call_driver(#name, function, __VA_ARGS__)) return error; \
  } while (false)
