// Runs the CUDA source on a CPU, in place of driver.cc. Blocks run one after the other, and a
// block's threads are coroutines that hand over at each barrier. Odd blocks take their threads
// backwards, so that a missing barrier shows whichever thread writes.
#include <dlfcn.h>
#include <ucontext.h>

#include <mutex>
#include <vector>

#include "launch.h"

#define __global__ __attribute__((visibility("default")))
#define __shared__ static
#define __launch_bounds__(...)

static struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;

static void __syncthreads();

#include "gpu.cu"

namespace {

using Place = void* [5];

struct Thread {
  Place place;
  bool done;
  alignas(64) char stack[32 << 10];
};

Place scheduler;
std::vector<Thread> threads(syncnorm::kThreads);
void (*kernel)(syncnorm::Norm, syncnorm::Map);
syncnorm::Norm norm;
syncnorm::Map map;

// Unlike swapcontext, these make no system call. AddressSanitizer must not take the jump for an
// exception, or it would forget the bounds of the locals.
#define UNWATCHED __attribute__((noinline, no_sanitize("address")))

UNWATCHED void resume(Place to) { __builtin_longjmp(to, 1); }

UNWATCHED void hand_over(Place from, Place to) {
  if (!__builtin_setjmp(from)) resume(to);
}

void run_thread() {
  for (;;) {
    __syncthreads();
    kernel(norm, map);
    threads[threadIdx.x].done = true;
  }
}

UNWATCHED void start(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&context, run_thread, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

bool run_block(unsigned count) {
  for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) {
    Thread& thread = threads[threadIdx.x];
    if (!thread.done) start(thread);
    thread.done = false;
  }
  unsigned done = 0;
  while (!done) {
    for (unsigned i = 0; i < count; ++i) {
      threadIdx.x = blockIdx.x % 2 ? count - 1 - i : i;
      hand_over(scheduler, threads[threadIdx.x].place);
      done += threads[threadIdx.x].done;
    }
  }
  return done == count;
}

}  // namespace

static void __syncthreads() { hand_over(threads[threadIdx.x].place, scheduler); }

const char* syncnorm::launch(const std::string& name, unsigned blocks, unsigned count,
                             Norm& given_norm, Map& given_map, void*) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  Dl_info self;
  dladdr(&mutex, &self);
  kernel =
      reinterpret_cast<decltype(kernel)>(dlsym(dlopen(self.dli_fname, RTLD_NOW), name.c_str()));
  if (!kernel) return "no such kernel";
  norm = given_norm, map = given_map, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block(count)) return "some threads left a barrier out";
  }
  return nullptr;
}
