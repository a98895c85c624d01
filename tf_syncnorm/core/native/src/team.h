// Shares the tasks of one op among a CPU's threads.
//
// TensorFlow's own parallel loops (`ThreadPool::ParallelFor` in xla/tsl/platform/threadpool.cc)
// give a task to whichever thread is free, and put the caller to sleep until all are done. On a
// small map, the waking and the cache misses cost more than the arithmetic. Here each member of a
// team starts on its own portion of the tasks, the same at every step, so that its part of a map
// stays in its core's cache. It then helps with the others' portions, so nobody waits for a member
// that is slow to wake.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "norm.h"
#include "tensorflow/core/platform/threadpool.h"

namespace syncnorm {

class Team {
 public:
  struct Work {
    Index tasks;
    bool backwards;  // Whether each member takes its own tasks from the last to the first.
    void (*run)(void* state, Index task);
    void* state;
  };

  // Returns when all tasks are done. The caller is member 0.
  static void parallel_for(const Work& work, int size, tensorflow::thread::ThreadPool& pool) {
    // A member may wake only after the others have done its portion and this function has returned.
    // It then still reads the counters, so each member shares the ownership of the team.
    const auto team = std::make_shared<Team>(work, size);
    take_part(team, 0, pool);
    while (team->done_ < work.tasks) std::this_thread::yield();
  }

  Team(const Work& work, int size) : work_(work), portions_(size) {}

 private:
  static void take_part(const std::shared_ptr<Team>& team, int member,
                        tensorflow::thread::ThreadPool& pool) {
    const int size = team->portions_.size();
    // The members wake each other in a binary tree, so that the caller pays for two and not for
    // all.
    for (int next = 2 * member + 1; next < least(2 * member + 3, size); ++next) {
      pool.Schedule([team, next, &pool] { take_part(team, next, pool); });
    }
    for (int turn = 0; turn < size; ++turn) team->work_on((member + turn) % size);
  }

  void work_on(int portion) {
    const Index size = portions_.size();
    const Index first = work_.tasks * portion / size,
                count = work_.tasks * (portion + 1) / size - first;
    for (Index taken; (taken = portions_[portion].taken++) < count; ++done_) {
      work_.run(work_.state, first + (work_.backwards ? count - 1 - taken : taken));
    }
  }

  // A thread takes a task by raising `taken`, so no task runs twice. Each counter has a cache line
  // of its own, or the members would slow each other down even while they keep to their portions.
  struct alignas(64) Portion {
    std::atomic<Index> taken = 0;
  };

  const Work work_;
  std::vector<Portion> portions_;
  // A task that is taken may still be running, so the caller waits for this count of finished ones.
  std::atomic<Index> done_ = 0;
};

}  // namespace syncnorm
