// The table through which the replicas of one machine add their messages: an all-reduce in shared
// memory. Read this file first, then exchange_memory.h (where the table lies), exchange_link.h (one
// replica's use of it) and exchange_ops.h (the TensorFlow ops).
//
//   | Table: the barrier | Seat 0: flags, row 0, row 1 | Seat 1: flags, row 0, row 1 | ...
//
// One round of the all-reduce is a *turn*:
//
//   1. Each replica writes its row, and then counts itself among those that have arrived.
//   2. The last to arrive ends the turn, in the same atomic step. This is the barrier: without
//      it, a replica could add a row that is half written.
//   3. Each replica adds up all rows, in the order of the ranks, and so gets the same bits.
//
// A fast replica may leave step 3 and write its next row while a slow one still reads this one. So
// each replica has two rows, for even and odd turns. Two are enough, and spare a second barrier: to
// come back to this row, the fast replica must pass the next turn, which cannot end until the slow
// one has arrived there, and that one arrives only after it has finished reading.
//
// Nothing here takes a lock. A process may be stopped or killed at any instruction, and one that
// held a lock would block the others where they could not notice its death.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <cstring>
#include <ctime>

namespace syncnorm::exchange {

constexpr size_t kRowBytes = 1 << 16;  // A longer message takes several turns.

// What a row says of its content. Replicas compare these before they add, so that they never add
// rows of different lengths, types or steps.
struct RowInfo {
  uint64_t bytes, offset;  // The whole message's length, and where this part of it starts.
  bool is_double;
  // How many training steps the sender has begun since its last message was added, and whether
  // replicas that differ in this are known to be at different steps. See `Link::collect`.
  uint32_t steps;
  bool steps_must_agree;
};

struct Row {
  // A replica that sits out leaves an old row behind, which must not be added again. So a row names
  // its turn. Turns count from 1, and 0 marks a row that holds nothing.
  uint64_t turn;
  RowInfo info;
  alignas(64) char data[kRowBytes];
};

// What belongs to one replica. Only that replica writes it, so no two writers can race.
struct Seat {
  // Its process id, by which `Memory::is_alive` knows the replicas of its own process.
  std::atomic<int> process;
  // It will never send again. A process that fails may hang in an exit handler and not die, and the
  // others would wait for it for ever.
  std::atomic<bool> left;
  // It sends nothing until all sit out, as a Horovod rank that has run out of data does in
  // `hvd.join()`. This tells a reader that its old row is no fault.
  std::atomic<bool> sits_out;
  // It rises for as long as the process runs, which tells a peer that is frozen from one that is
  // slow.
  std::atomic<uint64_t> heartbeats;
  Row rows[2];
};

// Fresh shared memory holds zeros, which are a valid table. A seat for each replica follows it.
class alignas(64) Table {
 public:
  static constexpr int kMostReplicas = (1 << 12) - 1;  // `Progress` counts them in 12 bits.
  static size_t bytes_for(int size) { return sizeof(Table) + size * sizeof(Seat); }

  // All replicas of the job have agreed to send through their tables. The first to read that
  // in a total sets it for all. They have all sent that message by then, so none switches early.
  std::atomic<bool> in_use;

  Seat& seat(int rank) { return reinterpret_cast<Seat*>(this + 1)[rank]; }

  // Writes a row, arrives, and returns the turn. The turn cannot end between its reading and the
  // arrival, because it needs this arrival. The row itself is plain memory. The atomic change that
  // follows publishes it: whoever sees that the turn has ended also sees every row of it.
  uint64_t post(int rank, int size, const RowInfo& info, const void* data, size_t bytes) {
    const uint64_t turn = current_turn();
    Row& row = seat(rank).rows[turn % 2];
    seat(rank).sits_out = false;
    row.turn = turn, row.info = info;
    if (bytes) std::memcpy(row.data, data, bytes);
    change(size, [](Progress& now) { ++now.arrived; });
    return turn;
  }

  bool has_ended(uint64_t turn) const { return current_turn() != turn; }

  // Takes a row back when its step has failed. If it stayed, a peer's message of a later step would
  // be added to it. The last peer may arrive at this very moment, so the check and the change are
  // one atomic step. If the peer wins, this returns false: the others are adding the row, and the
  // message counts as sent.
  bool withdraw(int rank, uint64_t turn) {
    Progress now = progress_, next;
    do {
      if (now.ended + 1 != turn) return false;
      next = now, --next.arrived;
    } while (!progress_.compare_exchange_weak(now, next));
    seat(rank).rows[turn % 2].turn = 0;
    return true;
  }

  // From now on, turns end without this replica. When the last replica sits out, all take part
  // again at once. Were each to return by itself, an early one could end a turn without a late one.
  void sit_out(int rank, int size) {
    seat(rank).sits_out = true;
    change(size, [size](Progress& now) { now.sitting_out = (now.sitting_out + 1) % size; });
  }

  // A turn may end after a waiter has checked it, but before the waiter is asleep. The wake-up
  // would then be lost. So a waiter reads `wake_count()` first, then checks, and then calls `sleep`
  // with that reading. The futex sleeps only if the count is still the same.
  uint32_t wake_count() const { return wake_count_; }
  void sleep(uint32_t wake_count, long nanoseconds) {
    const timespec limit = {0, nanoseconds};
    ++sleepers_;
    syscall(SYS_futex, &wake_count_, FUTEX_WAIT, wake_count, &limit, nullptr, 0);
    --sleepers_;
  }
  void wake_all() {
    ++wake_count_;
    if (sleepers_) syscall(SYS_futex, &wake_count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

 private:
  // The barrier's state: the turns that have ended, and the replicas that have arrived in this one
  // or sit out. With separate counters, one replica could withdraw just after another had counted
  // it and ended the turn. In one word, a compare-and-swap makes those changes exclude each other.
  struct Progress {
    uint64_t ended : 40, arrived : 12, sitting_out : 12;
  };
  static_assert(std::atomic<Progress>::is_always_lock_free);

  uint64_t current_turn() const { return uint64_t(progress_.load().ended) + 1; }

  // Applies `how` to the state and, if nobody is missing then, ends the turn, all in one atomic
  // step.
  template <class Change>
  void change(int size, Change how) {
    Progress now = progress_, next;
    do {
      next = now, how(next);
      if (next.arrived + next.sitting_out == size) ++next.ended, next.arrived = 0;
    } while (!progress_.compare_exchange_weak(now, next));
    if (next.ended != now.ended) wake_all();
  }

  std::atomic<Progress> progress_;
  // `sleepers_` spares `wake_all` its system call when nobody sleeps, which is usual. A waiter
  // raises it before the futex compares the count, and a waker reads it after raising the count. So
  // either the waker sees the sleeper, or the sleeper sees the new count.
  std::atomic<uint32_t> wake_count_, sleepers_;
};

}  // namespace syncnorm::exchange
