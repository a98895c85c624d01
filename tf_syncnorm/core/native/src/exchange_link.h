// One replica's link to the others on its machine: how they come to agree on a table
// (exchange_table.h), and how a message waits there.
//
// If one replica sent through the table while another used the job's all-reduce, each would wait
// for ever. So all must switch over at the same message. They agree through the all-reduce itself,
// whose total all of them see, in spare fields of the headers of their first two messages
// (`Offer`):
//
//   message 1   The first replica gives the table's address. The others then try to open it.
//   message 2   Each says whether it has. If all replicas of the job have, all switch over.
//
// The agreement thus needs no message of its own. A process that cannot take part, or has not even
// loaded this library, declines simply by leaving zeros in those fields.
//
// A message then goes like this. `send` posts it and spins briefly, on the op's own thread. If the
// peers are later than that, `wait_in_background` hands it to the link's thread, which sleeps on
// the table and watches for peers that have died.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "exchange_memory.h"

namespace syncnorm::exchange {

// The fields of a header that carry the agreement. They start at `OFFER` of core/headers.py. The
// all-reduce adds them, so a flag becomes a count, and a field that only one replica fills reaches
// all as it is.
//
//   kWilling                        1 unless this replica has declined
//   kSeated                         1 once it has opened the table
//   kProcess, kDescriptor, kToken   the table's `Address` from the first replica; 0 from the rest
enum Offer { kWilling, kSeated, kProcess, kDescriptor, kToken, kOfferSize = kToken + 2 };

enum Route { kUndecided, kDirect, kAllReduce };

// How a message has ended. `report` in exchange_ops.h has the error for each.
enum Outcome {
  kWaiting,  // It has not: it waits for a peer, or a part of it must be sent again.
  kAdded,
  kLengthsDiffer,  // The replicas are at different layers.
  kLeftBehind,     // Another replica has given this step up, and sends a later one's message.
  kCancelled,
  kAborted,
  kPeerEnded,
  kPeerFrozen,
  kPeerLate,
  kStaleRow,
  kBusy,
};

struct Settings {
  int rank, size;  // Among the replicas that share the table.
  int job_size;
  bool steps_agree;  // Whether all must begin the same steps: true of workers, not of Horovod.
  // Seconds for which a peer's process may stand still, and for which a message may wait. 0 means
  // no limit.
  double frozen_limit, late_limit;
};

struct Message {
  const char* values;
  char* total;
  size_t bytes;
  bool is_double;
  std::atomic<bool> cancelled = false;
  int culprit = -1;  // The rank that an outcome is about.
  // A message that is longer than a row goes in several parts. These are where the current part
  // starts, and the turn in which it was posted, or 0 if it is not in the table now.
  size_t offset = 0;
  uint64_t turn = 0;
};

// A link lives as long as its process, since any trace may name it.
class Link {
  using Clock = std::chrono::steady_clock;
  // How long `send` spins. To sleep and be woken costs some 100 µs, and most waits between two
  // replicas are shorter than that.
  static constexpr std::chrono::microseconds kSpinTime{500};
  static constexpr double kCheckInterval = 0.1;  // Seconds between two looks at the peers' health.

 public:
  explicit Link(const Settings& settings) : s_(settings) {
    if (s_.size > Table::kMostReplicas) {
      decline(E2BIG);
    } else if (s_.rank == 0) {
      take_seat(Memory::create(s_.size));
    }
  }

  Route route() const {
    const Memory* memory = memory_;
    return declined_ ? kAllReduce : memory && memory->table->in_use ? kDirect : kUndecided;
  }

  // Why this replica could not make or open the table, as an `errno`; or 0 if it was not the cause.
  int obstacle() const { return obstacle_; }

  // Fills in the `Offer` of a message that is about to go through the all-reduce.
  template <class Real>
  void write_offer(Real* offer) const {
    if (declined_) return;
    const Memory* memory = memory_;
    offer[kWilling] = 1, offer[kSeated] = memory != nullptr;
    if (s_.rank != 0) return;
    const Address& address = memory->address;
    offer[kProcess] = address.process, offer[kDescriptor] = address.descriptor;
    offer[kToken] = address.token[0], offer[kToken + 1] = address.token[1];
  }

  // Takes the sum of the offers of `senders` replicas. A Horovod rank that has joined is no sender.
  // It has not declined, and may still offer later, so the route then stays undecided.
  template <class Real>
  void read_offers(const Real* sum, Real senders) {
    steps_ = 0;
    if (route() != kUndecided) return;
    if (sum[kSeated] == s_.job_size && memory_) {
      table().in_use = true;
    } else if (sum[kWilling] < senders) {
      decline(0);
    } else if (!memory_ && sum[kProcess] > 0) {
      const int token[] = {int(sum[kToken]), int(sum[kToken + 1])};
      take_seat(
          Memory::open({int(sum[kProcess]), int(sum[kDescriptor]), {token[0], token[1]}}, s_.size));
    }
  }

  // Sends a message, and spins briefly for its total. After `kWaiting`, call `wait_in_background`.
  Outcome send(Message& message) {
    if (busy_.exchange(true)) return kBusy;
    const auto end = Clock::now() + kSpinTime;
    Outcome outcome;
    while ((outcome = advance(message)) == kWaiting) {
      if (Clock::now() > end) return kWaiting;
      sched_yield();  // With more replicas than cores, the one that we wait for may need this core.
    }
    // This outcome is reported only after a wait (`wait_for_own_error`), which must not hold the
    // op's thread.
    if (outcome == kLeftBehind) return left_behind_ = true, kWaiting;
    busy_ = false;
    return outcome;
  }

  // Hands the wait to the link's own thread, which sleeps until it can call `done`. To wait on the
  // op's thread could deadlock: TensorFlow may have only that one, and a peer may be waiting for
  // another op that is queued on it.
  void wait_in_background(Message& message, std::function<void(Outcome)> done) {
    {
      std::lock_guard lock(mutex_);
      waiting_ = &message, done_ = std::move(done);
    }
    handed_over_.notify_one();
  }

  // Any thread may call these.
  void cancel(Message& message) { message.cancelled = true, table().wake_all(); }
  void abort() { aborted_ = true; }
  void begin_step() { ++steps_; }

  // For `hvd.join()`: this replica sends nothing until all sit out. Call it between two messages.
  void sit_out() {
    if (route() != kDirect) return;
    steps_ = 0, interrupted_ = false;
    table().sit_out(s_.rank, s_.size);
  }

  // Tells the peers that this replica will never send again. It is called at exit. A forked child
  // runs its parent's exit handlers too, so the process id is checked, or the end of a data loader
  // would give up the parent's seat.
  void leave() {
    declined_ = true;
    if (memory_ && table().seat(s_.rank).process == getpid()) table().seat(s_.rank).left = true;
  }

 private:
  Table& table() const { return *memory_.load()->table; }

  void decline(int obstacle) { obstacle_ = obstacle, declined_ = true; }

  void take_seat(Memory* memory) {
    if (!memory || !memory->take_seat(s_.rank)) return decline(errno);
    memory_ = memory;
    std::thread([this] { serve(); }).detach();
  }

  // Takes a message as far as it goes without waiting.
  Outcome advance(Message& message) {
    do {
      const size_t bytes = std::min(kRowBytes, message.bytes - message.offset);
      if (!message.turn) {
        if (aborted_) return kAborted;
        const RowInfo info = {message.bytes, message.offset, message.is_double, steps_,
                              s_.steps_agree || interrupted_};
        message.turn = table().post(s_.rank, s_.size, info, message.values + message.offset, bytes);
      }
      if (!table().has_ended(message.turn)) return kWaiting;
      const Outcome outcome = collect(message, bytes);
      message.turn = 0;
      if (outcome == kAdded) {
        message.offset += bytes;
      } else if (outcome != kWaiting) {
        return outcome;
      }
    } while (message.offset < message.bytes);
    return kAdded;
  }

  // Checks the rows of a turn that has ended, and adds them. They cannot change meanwhile, for the
  // reason at the top of exchange_table.h. `kWaiting` means that this part must be sent again.
  Outcome collect(Message& message, size_t bytes) {
    rows_.clear();
    for (int rank = 0; rank < s_.size; ++rank) {
      const Row& row = table().seat(rank).rows[message.turn % 2];
      if (row.turn == message.turn) {
        rows_.push_back(&row);
      } else if (!table().seat(rank).sits_out) {
        return message.culprit = rank, kStaleRow;
      }
    }
    const RowInfo& own = table().seat(s_.rank).rows[message.turn % 2].info;
    uint32_t least = own.steps, most = own.steps;
    bool must_agree = false, alike = true;
    for (const Row* row : rows_) {
      const RowInfo& other = row->info;
      least = std::min(least, other.steps), most = std::max(most, other.steps);
      must_agree |= other.steps_must_agree;
      alike &= other.bytes == own.bytes && other.offset == own.offset;
      alike &= other.is_double == own.is_double;
    }
    // After an error, one replica may be in its next step while another is still in the failed one.
    // Their messages could well be of the same layer, so no header would notice, and statistics of
    // two batches would be mixed. But the first has begun more steps since their last common
    // message. So the older step fails, and the newer one sends again until that replica has caught
    // up.
    //
    // Only traced steps are counted, and the counts need not always agree: Horovod lets a rank call
    // a function that the others skip. There, they are compared only after a wait was interrupted.
    // In an eager step, or if a Horovod rank fails between two messages, the header alone guards
    // the pairing, as it does for the all-reduce.
    if (must_agree && least != most) return own.steps == most ? kWaiting : kLeftBehind;
    steps_ = 0, interrupted_ = false;
    if (!alike) return kLengthsDiffer;
    char* total = message.total + message.offset;
    message.is_double ? add_rows<double>(total, bytes) : add_rows<float>(total, bytes);
    return kAdded;
  }

  template <class Real>
  void add_rows(char* output, size_t bytes) const {
    Real* __restrict total = reinterpret_cast<Real*>(output);
    std::memcpy(total, rows_[0]->data, bytes);
    for (size_t rank = 1; rank < rows_.size(); ++rank) {
      const Real* values = reinterpret_cast<const Real*>(rows_[rank]->data);
      for (size_t i = 0; i < bytes / sizeof(Real); ++i) total[i] += values[i];
    }
  }

  // The link's own thread. It takes over the waits, and between them wakes four times a second to
  // give this replica's heartbeat.
  void serve() {
    for (;;) {
      ++table().seat(s_.rank).heartbeats;
      std::unique_lock lock(mutex_);
      if (!handed_over_.wait_for(lock, std::chrono::milliseconds(250), [&] { return waiting_; })) {
        continue;
      }
      Message& message = *std::exchange(waiting_, nullptr);
      const auto done = std::move(done_);
      lock.unlock();
      Outcome outcome = std::exchange(left_behind_, false) ? kLeftBehind : wait(message);
      if (outcome == kLeftBehind) outcome = wait_for_own_error(message);
      busy_ = false;
      done(outcome);
    }
  }

  Outcome wait(Message& message) {
    PeerHistory history(s_.size);
    for (;;) {
      // This is read before the checks below, so that no wake-up after them is lost.
      const uint32_t wake_count = table().wake_count();
      Outcome outcome = advance(message);
      if (outcome != kWaiting) return outcome;
      outcome = message.cancelled ? kCancelled
                : aborted_        ? kAborted
                                  : check_peers(message, history);
      if (outcome == kWaiting) {
        table().sleep(wake_count, kCheckInterval * 1e9);
      } else if (table().withdraw(s_.rank, message.turn)) {
        interrupted_ = true;
        return outcome;
      }
      // If the row could not be withdrawn, its turn has just ended, and the next round collects it.
    }
  }

  // The error that made a peer give this step up is often about to strike here too, as with a NaN
  // that all replicas share. TensorFlow reports only a step's first error, and that one would tell
  // the user more than `kLeftBehind`. So it gets two seconds in which to cancel the step.
  Outcome wait_for_own_error(Message& message) {
    const auto end = Clock::now() + std::chrono::seconds(2);
    while (!message.cancelled && Clock::now() < end)
      table().sleep(table().wake_count(), kCheckInterval * 1e9);
    interrupted_ = true;
    return message.cancelled ? kCancelled : kLeftBehind;
  }

  // What one wait has seen of the peers' heartbeats. `seconds` counts checks, and is not read from
  // a clock. A scheduler may suspend the whole job for hours, after which a clock would make every
  // peer look frozen.
  struct PeerHistory {
    explicit PeerHistory(int size) : heartbeats(size), last_heartbeat(size) {}
    Clock::time_point last_look = Clock::now();
    double seconds = 0;
    std::vector<uint64_t> heartbeats;
    std::vector<double> last_heartbeat;
  };

  Outcome check_peers(Message& message, PeerHistory& history) {
    if (Clock::now() - history.last_look < std::chrono::duration<double>(kCheckInterval))
      return kWaiting;
    history.last_look = Clock::now(), history.seconds += kCheckInterval;
    ++table().seat(s_.rank).heartbeats;
    for (int rank = 0; rank < s_.size; ++rank) {
      const uint64_t heartbeats = table().seat(rank).heartbeats;
      if (heartbeats != std::exchange(history.heartbeats[rank], heartbeats))
        history.last_heartbeat[rank] = history.seconds;
      message.culprit = rank;
      if (!memory_.load()->is_alive(rank)) return kPeerEnded;
      const double silence = history.seconds - history.last_heartbeat[rank];
      if (s_.frozen_limit > 0 && silence > s_.frozen_limit) return kPeerFrozen;
    }
    return s_.late_limit > 0 && history.seconds > s_.late_limit ? kPeerLate : kWaiting;
  }

  const Settings s_;
  // These are atomic because the op's thread, the link's thread and Python all use them. `memory_`
  // is set once, after the seat is taken, so whoever sees it can use the table.
  std::atomic<Memory*> memory_ = nullptr;
  std::atomic<int> obstacle_ = 0;
  // The steps that this replica has begun since its last message was added.
  std::atomic<uint32_t> steps_ = 0;
  // `interrupted_`: the last message failed here, so the peers may be at another step, and the next
  // message must compare `steps_` even if the engine does not keep the steps together.
  std::atomic<bool> declined_ = false, aborted_ = false, interrupted_ = false;

  // A replica has one row in a turn. If two threads sent at once, the second would overwrite it and
  // arrive in place of a peer. So `send` sets this flag, and refuses a message if it was set.
  // Whoever has set it owns the next two members until the message has its outcome.
  std::atomic<bool> busy_ = false;
  std::vector<const Row*> rows_;
  bool left_behind_ = false;

  // The hand-over of a message from the op's thread to the link's. The mutex guards `waiting_` and
  // `done_`, so that the link's thread never sees a message without its callback.
  std::mutex mutex_;
  std::condition_variable handed_over_;
  Message* waiting_ = nullptr;
  std::function<void(Outcome)> done_;
};

}  // namespace syncnorm::exchange
