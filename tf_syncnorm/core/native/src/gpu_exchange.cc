// An all-reduce of a short vector among the GPUs of one process. It is made only of work that is
// queued on the GPUs' own streams, and passes through a table in pinned host memory:
//
//             send                                 deliver
//   GPU 0     stamp_row, copy to row 0, event 0    wait for event 1, copy the table back, add_rows
//   GPU 1     stamp_row, copy to row 1, event 1    wait for event 0, copy the table back, add_rows
//
// Three races must be prevented, each of which is told where its cure is:
//
//   - a GPU reads a row before its owner has written it: the events, `HostTable::sent`;
//   - a GPU waits for an event before it is recorded: the hosts meet before `deliver`;
//   - a later message overwrites a row that a GPU has yet to read: `TablePool`.
//
// The host never waits for a message, so it can go on queueing the step. It reads one flag from
// each GPU when the step ends (backends/direct/gpus.py). No kernel spins on a flag
// either: one that did could deadlock with NCCL's kernels, or with a driver call that waits for the
// whole device, as the lazy loading of a module does.
#include "gpu_exchange.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "driver.h"
#include "launch.h"

namespace syncnorm {
namespace {

constexpr unsigned kPortable = 1;  // CU_MEMHOSTALLOC_PORTABLE: pinned for every context.
constexpr unsigned kUntimed = 2;   // CU_EVENT_DISABLE_TIMING
// Tables are never freed, so each is made large enough to serve nearly any later message.
constexpr size_t kLeastBytes = 1 << 20;

// Pinned memory with a row for each GPU. It is never freed, because to free pinned memory waits for
// every GPU.
struct HostTable {
  size_t bytes;
  // The streams run independently, so a quick GPU could copy the table back before a slow one has
  // written its row. Each GPU therefore records its event here after the copy of its row, and the
  // others' streams wait for it before they read.
  std::vector<void*> sent;
  char* memory = nullptr;
};

// The tables of one group of GPUs.
//
// The host runs ahead of the GPUs. When it has queued all of message A, a slow GPU may not yet have
// read A's table. If the next message, B, took the same table, a quick GPU would overwrite its row
// under that reader. So A's table becomes `busy`, and B takes another.
//
// B also shows when A's table is safe again, with no wait on the host. On each stream, B's send is
// queued behind that GPU's reading of A. B's delivery makes every stream wait for all of B's sends.
// So whatever is queued after B's delivery runs after every reading of A, and from then on A's
// table is `free`. When one message follows another, two tables thus alternate.
struct TablePool {
  std::list<HostTable> free, busy;
};

// Each GPU's op sends from a thread of its own. This guards the pools, the counter, and a message's
// choice of its table.
std::mutex mutex;
std::map<std::string, TablePool> pools;
Index turns;  // The serial number of the newest message. gpu.h says what it is for.

const char* launch_on(const char* kernel, ExchangeRows& rows, void* stream) {
  void* arguments[] = {&rows};
  const Index blocks = std::max(divide_up(rows.count, kThreads), 1LL);
  return launch(kernel, blocks, kThreads, arguments, stream);
}

// Holds a stream back. The trial in backends/direct delays one GPU so, to provoke the races above.
void pause(void* milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(reinterpret_cast<intptr_t>(milliseconds)));
}

class StreamMessage final : public GpuMessage {
 public:
  StreamMessage(const char* group, int size) : members_(size) {
    const std::lock_guard<std::mutex> lock(mutex);
    pool_ = &pools[group], turn_ = ++turns;
    earlier_.swap(pool_->busy);
  }

  // Only a delivery proves that the earlier tables have been read, so after a failure they stay
  // busy.
  ~StreamMessage() override {
    const std::lock_guard<std::mutex> lock(mutex);
    std::list<HostTable>& next = delivered_ ? pool_->free : pool_->busy;
    next.splice(next.end(), earlier_);
    pool_->busy.splice(pool_->busy.end(), own_);
  }

  const char* send(int rank, const ExchangeRows& given, void* stream, int delay_ms) override {
    Member& member = members_[rank] = {given, stream, delay_ms, nullptr};
    ExchangeRows& rows = member.rows;
    rows.turn = turn_;
    DRIVER(cuCtxGetCurrent, &member.context);
    if (const char* error = take_table(rows)) return error;
    HostTable& table = own_.front();
    const size_t bytes = rows.row_bytes();
    if (!table.sent[rank]) DRIVER(cuEventCreate, &table.sent[rank], kUntimed);
    if (const char* error = launch_on("stamp_row", rows, stream)) return error;
    DRIVER(cuMemcpyDtoHAsync_v2, table.memory + rank * bytes, rows.table, bytes, stream);
    DRIVER(cuEventRecord, table.sent[rank], stream);
    return nullptr;
  }

  // A stream's wait refers to the event's latest record at the time when the wait is queued. If the
  // owner had not yet recorded it for this message, the wait would pass at once, with no error. So
  // this may be called only after every `send` has returned, which gpu_exchange_op.h sees to.
  const char* deliver() override {
    void* context;
    DRIVER(cuCtxGetCurrent, &context);
    const char* failure = nullptr;
    for (size_t rank = 0; rank < members_.size() && !failure; ++rank) failure = receive(rank);
    // TensorFlow remembers which context it made current on this thread, and skips the call if it
    // wants that one again (xla/stream_executor/gpu/scoped_activate_context.cc). So it must find
    // the context as it left it.
    DRIVER(cuCtxSetCurrent, context);
    delivered_ = !failure;
    return failure;
  }

 private:
  struct Member {
    ExchangeRows rows;
    void* stream;
    intptr_t delay_ms;
    void* context;
  };

  // All GPUs must write into the same table, and they send at the same time. So the first to get
  // the lock chooses it, and the others check that their messages are alike.
  const char* take_table(const ExchangeRows& rows) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (own_.empty()) {
      count_ = rows.count, is_double_ = rows.is_double;
      const size_t bytes = members_.size() * rows.row_bytes();
      const auto fits = [bytes](const HostTable& table) { return table.bytes >= bytes; };
      const auto found = std::find_if(pool_->free.begin(), pool_->free.end(), fits);
      if (found != pool_->free.end()) {
        own_.splice(own_.end(), pool_->free, found);
      } else {
        own_.push_back({std::max(2 * bytes, kLeastBytes), std::vector<void*>(members_.size())});
      }
    }
    if (rows.count != count_ || rows.is_double != is_double_)
      return "the messages differ in length or type";
    HostTable& table = own_.front();
    if (!table.memory) DRIVER(cuMemHostAlloc, &table.memory, table.bytes, kPortable);
    return nullptr;
  }

  // Queues one GPU's half of the delivery. Its own row needs no event, since its stream runs in
  // order.
  const char* receive(size_t rank) {
    auto& [rows, stream, delay_ms, context] = members_[rank];
    const HostTable& table = own_.front();
    DRIVER(cuCtxSetCurrent, context);
    for (size_t peer = 0; peer < members_.size(); ++peer) {
      if (peer != rank) DRIVER(cuStreamWaitEvent, stream, table.sent[peer], 0u);
    }
    if (delay_ms) DRIVER(cuLaunchHostFunc, stream, &pause, reinterpret_cast<void*>(delay_ms));
    const size_t bytes = members_.size() * rows.row_bytes();
    DRIVER(cuMemcpyHtoDAsync_v2, rows.table, table.memory, bytes, stream);
    return launch_on("add_rows", rows, stream);
  }

  TablePool* pool_;
  Index turn_, count_ = 0;
  bool is_double_ = false, delivered_ = false;
  std::vector<Member> members_;
  std::list<HostTable> own_;      // One table, or none before the first send.
  std::list<HostTable> earlier_;  // Those that were busy when this message opened.
};

}  // namespace

EXPORT GpuMessage* syncnorm_open_message(const char* group, int size) {
  return new StreamMessage(group, size);
}

}  // namespace syncnorm
