// Decides when the streams' work runs.
#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "machine.h"

namespace simulator {
namespace {

using Lock = std::unique_lock<Mutex>;

// TensorFlow's threads outlive the statics, so these are never destroyed.
Mutex mutex;
auto& changed = *new std::condition_variable_any;
auto& streams = *new std::vector<CUstream>;
std::mt19937 order(setting("SEED", 0));
bool held;
int sleepers;  // The hosts that wait for more work to be queued.
std::atomic<CUresult> sticky{CUDA_SUCCESS};

void wake() {
  if (sleepers) changed.notify_all();
}

bool can_run(CUstream stream) {
  if (held || stream->queue.empty()) return false;
  const Work& next = stream->queue.front();
  return !next.ready || next.ready();
}

// Runs work until `done` holds or no stream can go on. A stream runs for a burst of 1 to 64 pieces,
// so that one GPU gets far ahead of another as often as they alternate.
template <class Done>
bool run_until(Done done) {
  while (!done()) {
    std::vector<CUstream> ready;
    for (CUstream stream : streams) {
      if (can_run(stream)) ready.push_back(stream);
    }
    if (ready.empty()) return false;
    CUstream stream = ready[order() % ready.size()];
    for (int burst = 1 << order() % 7; burst && can_run(stream) && !done(); --burst) {
      if (const auto& run = stream->queue.front().run) run();
      stream->queue.pop_front(), ++stream->finished;
    }
    wake();
  }
  return true;
}

void wait(Lock& lock, Mark mark) {
  while (!run_until([&] { return mark.reached(); })) ++sleepers, changed.wait(lock), --sleepers;
}

Mark push(CUstream stream, Work work) {
  stream->queue.push_back(std::move(work));
  wake();
  return {stream, ++stream->queued};
}

}  // namespace

CUstream new_stream(int device) {
  const Lock lock(mutex);
  return streams.emplace_back(new CUstream_st{device, {}});
}

CUstream or_default(CUstream stream) {
  static Mutex own;
  static auto& defaults = *new std::map<int, CUstream>;
  if (uintptr_t(stream) > uintptr_t(CU_STREAM_PER_THREAD)) return stream;
  const Lock lock(own);
  CUstream& found = defaults[current->device];
  return found ? found : found = new_stream(current->device);
}

Mark enqueue(CUstream stream, Work work) {
  const Lock lock(mutex);
  return push(stream, std::move(work));
}

// The function runs on a thread of its own, and its stream stands still meanwhile. It counts as
// slow: all that the other streams can do is done before it is taken to have returned.
void enqueue_host_function(CUstream stream, std::function<void()> function) {
  const auto returned = std::make_shared<bool>(false);
  const Lock lock(mutex);
  const Mark before = {stream, stream->queued};
  push(stream, {nullptr, [returned] { return *returned; }});
  std::thread([=] {
    Lock own(mutex);
    wait(own, before);
    own.unlock();
    function();
    own.lock();
    run_until([] { return false; });
    *returned = true;
    wake();
  }).detach();
}

bool poll(Mark mark) {
  const Lock lock(mutex);
  return run_until([&] { return mark.reached(); });
}

void wait(Mark mark) {
  Lock lock(mutex);
  wait(lock, mark);
}

void wait_for_device(int device) {
  Lock lock(mutex);
  std::vector<Mark> ends;
  for (CUstream stream : streams) {
    if (stream->device == device) ends.push_back({stream, stream->queued});
  }
  for (Mark end : ends) wait(lock, end);
}

CUresult sticky_error() { return sticky; }
void set_sticky_error(CUresult code) { sticky = code; }

EXPORT void simulator_seed(int seed) {
  const Lock lock(mutex);
  order.seed(seed);
}

// While the GPUs are held, no work runs, however long a host waits.
EXPORT void simulator_hold(bool on) {
  const Lock lock(mutex);
  held = on;
  wake();
}

}  // namespace simulator
