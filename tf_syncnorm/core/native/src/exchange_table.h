// The table through which the replicas of one machine add their messages. It lies in memory that
// they share, and takes no lock, because a process may be stopped or killed at any instruction.
//
// A turn goes like this:
//   1. Each replica writes its row, and then counts itself among those that have arrived.
//   2. The last to arrive ends the turn, in the same atomic step.
//   3. Each replica adds up all rows, in the order of the ranks, and so gets the same bits.
//
// A fast replica may write its next row while a slow one still reads this one. So each replica has
// two rows, for even and odd turns. Two are enough: the next turn cannot end until the slow replica
// has arrived there, which it does only after it has finished reading.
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

// What a row says of its content.
struct RowInfo {
  uint64_t bytes, offset;  // The whole message's length, and where this part of it starts.
  bool is_double;
  // How many steps the sender has begun since its last message was added, and whether replicas that
  // differ in this are known to be at different steps.
  uint32_t steps;
  bool steps_must_agree;
};

struct Row {
  uint64_t turn;  // Turns count from 1, so 0 marks a row that holds nothing.
  RowInfo info;
  alignas(64) char data[kRowBytes];
};

// What belongs to one replica. Only that replica writes it.
struct Seat {
  std::atomic<int> process;
  std::atomic<bool> left;            // It will never send again.
  std::atomic<bool> sits_out;        // It sends nothing until all sit out, as in `hvd.join()`.
  std::atomic<uint64_t> heartbeats;  // Rises for as long as its process runs.
  Row rows[2];
};

// Fresh shared memory holds zeros, which are a valid table. A seat for each replica follows it.
class alignas(64) Table {
 public:
  static constexpr int kMostReplicas = (1 << 12) - 1;
  static size_t bytes_for(int size) { return sizeof(Table) + size * sizeof(Seat); }

  std::atomic<bool> in_use;  // All replicas of the job have agreed to send through their tables.

  Seat& seat(int rank) { return reinterpret_cast<Seat*>(this + 1)[rank]; }

  // Writes a row, and returns its turn. That turn cannot end before this replica has arrived.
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

  // Takes a row back, so that no later step is added to it. That fails if the turn has ended: the
  // others are then adding this row, and the message counts as sent.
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

  // To sleep safely, read `rings()`, then check what you wait for, and then call this. It returns
  // at once if the bell has rung since that reading, so no wake-up is lost in between.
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
  // One word, so that to arrive, to withdraw and to end a turn exclude each other.
  struct Progress {
    uint64_t ended : 40, arrived : 12, sitting_out : 12;
  };
  static_assert(std::atomic<Progress>::is_always_lock_free);

  uint64_t current_turn() const { return uint64_t(progress_.load().ended) + 1; }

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
  std::atomic<uint32_t> wake_count_, sleepers_;
};

}  // namespace syncnorm::exchange
