// Takes the place of driver.cc, and runs each kernel at once on the host's own memory. There,
// unlike in a pool of a GPU's memory, AddressSanitizer knows where each tensor ends.
#include "kernels.h"
#include "launch.h"

const char* syncnorm::launch(const std::string& name, unsigned blocks, unsigned threads,
                             void** arguments, void*) {
  void* kernel = simulator::find_kernel(name);
  const auto as_it_is = [](const void* pointer) { return const_cast<void*>(pointer); };
  return kernel ? simulator::bind(kernel, blocks, threads, arguments, as_it_is)()
                : "no such kernel";
}

// With one, a small tensor gives a thread as many rows as a large one does on a real GPU.
const char* syncnorm::count_multiprocessors(int& count) {
  count = 1;
  return nullptr;
}
