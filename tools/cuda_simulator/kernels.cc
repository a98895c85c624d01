// Blocks run one after the other, and a block's threads are coroutines that hand over at each
// barrier. Odd blocks take their threads backwards, so that a missing barrier shows whichever
// thread writes.
#include "kernels.h"

#include <dlfcn.h>
#include <ucontext.h>

#include <mutex>
#include <vector>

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
const std::function<void()>* body;  // What each thread runs.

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
    (*body)();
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

const char* run_grid(unsigned blocks, unsigned count, const std::function<void()>& each) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (count > threads.size()) return "a block has too many threads";
  body = &each, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block(count)) return "some threads left a barrier out";
  }
  return nullptr;
}

}  // namespace

static void __syncthreads() { hand_over(threads[threadIdx.x].place, scheduler); }

namespace simulator {

void* find_kernel(const std::string& name) {
  Dl_info self;
  dladdr(&scheduler, &self);
  return dlsym(dlopen(self.dli_fname, RTLD_NOW), name.c_str());
}

// A pointer that is missing from these lists stays a device's, so the kernel crashes on it.
Launch bind(void* kernel, unsigned blocks, unsigned count, void** arguments,
            const Translate& translate) {
  using namespace syncnorm;
  const auto translate_all = [&](auto*&... pointers) {
    ((pointers = pointers ? decltype(+pointers)(translate(pointers)) : nullptr), ...);
  };
  if (kernel == stamp_row || kernel == add_rows) {
    ExchangeRows r = *static_cast<ExchangeRows*>(arguments[0]);
    translate_all(r.message, r.table, r.total, r.fresh);
    const auto typed = reinterpret_cast<void (*)(ExchangeRows)>(kernel);
    return [=] { return run_grid(blocks, count, [&] { typed(r); }); };
  }
  Norm n = *static_cast<Norm*>(arguments[0]);
  Map m = *static_cast<Map*>(arguments[1]);
  translate_all(m.x, m.shortcut, m.dy, m.mask, m.out, m.dshortcut);
  translate_all(n.gamma, n.beta, n.dmoments, n.moments, n.dgamma, n.dbeta, n.partials);
  translate_all(n.message, n.total, n.sent, n.forward_total, n.matched);
  translate_all(n.rate, n.moving[0], n.moving[1], n.moved[0], n.moved[1]);
  const auto typed = reinterpret_cast<void (*)(Norm, Map)>(kernel);
  return [=] { return run_grid(blocks, count, [&] { typed(n, m); }); };
}

}  // namespace simulator
