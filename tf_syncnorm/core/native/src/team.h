// Shares the tasks of one op among a CPU's threads.
//
// TensorFlow's own `Shard` hands out tasks in no fixed way, and puts the caller to sleep until they
// are done. On a small map, that costs more than the arithmetic. Here each member of a team starts
// on its own run of the tasks, the same at every step, so that its part of a map stays in its
// core's cache. It then helps the others, so nobody waits for a member that is slow to wake.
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
    // A member may wake long after the others have done its part, so it keeps the team alive.
    const auto team = std::make_shared<Team>(work, size);
    take_part(team, 0, pool);
    while (team->done_ < work.tasks) std::this_thread::yield();
  }

  Team(const Work& work, int size) : work_(work), portions_(size) {}

 private:
  static void take_part(const std::shared_ptr<Team>& team, int member,
                        tensorflow::thread::ThreadPool& pool) {
    const int size = team->portions_.size();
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

  struct alignas(64) Portion {
    std::atomic<Index> taken = 0;
  };

  const Work work_;
  std::vector<Portion> portions_;
  std::atomic<Index> done_ = 0;
};

}  // namespace syncnorm
