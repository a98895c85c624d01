// Adds a short vector across the GPUs of one process, by work that is queued on their own streams:
//
//    send      stamp the row with its turn, copy it to a table on the host, record an event
//    deliver   wait for the other GPUs' events, copy the table back, add its rows
//
// The host never waits for a GPU. No kernel spins either: one that did could deadlock with NCCL's,
// or with a driver call that waits for the whole device, as the lazy loading of a module does.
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
constexpr size_t kLeastBytes = 1 << 20;

// It is never freed, because to free pinned memory waits for every GPU.
struct HostTable {
  size_t bytes;
  std::vector<void*> sent;  // For each GPU, the event that follows the copy of its row.
  char* memory = nullptr;
};

// The host runs ahead of the GPUs, so the copies of a table are still queued when its message ends.
// If the next message took that table, a quick GPU would overwrite a row that a slow one has yet to
// read. So the table becomes `busy`. A message that opens after that is sent behind those copies on
// every stream, and its delivery makes each stream wait for all of its sends. Whatever is queued
// after that delivery thus runs after those copies, and the table is `free` again.
//
// When one message follows another, two tables take turns.
struct TablePool {
  std::list<HostTable> free, busy;
};

std::mutex mutex;
std::map<std::string, TablePool> pools;
Index turns;

const char* launch_on(const char* kernel, ExchangeRows& rows, void* stream) {
  void* arguments[] = {&rows};
  const Index blocks = std::max(divide_up(rows.count, kThreads), 1LL);
  return launch(kernel, blocks, kThreads, arguments, stream);
}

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

  // A wait for an event that is not yet recorded does nothing, silently. That is why the hosts must
  // meet before any of the waits is queued.
  const char* deliver() override {
    void* context;
    DRIVER(cuCtxGetCurrent, &context);
    const char* failure = nullptr;
    for (size_t rank = 0; rank < members_.size() && !failure; ++rank) failure = receive(rank);
    DRIVER(cuCtxSetCurrent, context);  // TensorFlow remembers which one it made current.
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

  // The first sender chooses the table. The others may be sending at the same time.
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
