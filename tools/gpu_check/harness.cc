// Runs a layer forward and backward on one or more streams, as ops.cc would. harness.py calls it.
#include <cmath>
#include <map>
#include <memory>

#include "driver.h"
#include "gpu.cc"
#include "gpu_exchange.h"

namespace syncnorm {

extern "C" OpenGpuMessage syncnorm_open_message;

// One replica's part. `Shard` in harness.py has the same fields.
struct Shard {
  Index type, activation, segments, outer, channels, inner, group, delay_ms;
  void *context, *stream;
  void *x, *shortcut, *dy, *mask, *gamma, *beta, *y, *dx, *dshortcut, *dgamma, *dbeta, *fresh;
};

namespace {

Norm norm_of(const Shard& s) {
  Norm norm = {};
  norm.type = Type(s.type), norm.activation = Activation(s.activation), norm.cap = INFINITY;
  norm.segments = s.segments, norm.channels = s.channels, norm.group_size = s.group;
  norm.epsilon = 1e-3f, norm.table_rows = 1;
  norm.gamma = static_cast<float*>(s.gamma), norm.beta = static_cast<float*>(s.beta);
  norm.dgamma = static_cast<float*>(s.dgamma), norm.dbeta = static_cast<float*>(s.dbeta);
  return norm;
}

Map map_of(const Shard& s, Step step) {
  Map map = {};
  map.outer = s.outer, map.inner = s.inner;
  map.x = s.x, map.shortcut = s.shortcut, map.dy = s.dy, map.mask = static_cast<bool*>(s.mask);
  map.out = step == kApply ? s.y : s.dx, map.dshortcut = s.dshortcut;
  return map;
}

// Each buffer is an allocation of just its size, so that a sanitizer knows where it ends. It lasts
// as long as the process, and a later layer that wants the same buffer gets it again.
void* buffer(void* stream, const char* name, size_t bytes) {
  static std::map<std::tuple<void*, std::string, size_t>, void*> buffers;
  void*& found = buffers[{stream, name, bytes}];
  if (!found) call_driver("cuMemAlloc_v2", driver_function("cuMemAlloc_v2"), &found, bytes);
  return found;
}

struct Stream final : Host {
  void* handle;
  explicit Stream(void* given) : handle(given) {}
  void* scratch(Index bytes) override { return buffer(handle, "scratch", std::max(bytes, 1LL)); }
  void parallel_for(Index, Index, void (*)(void*, Index), void*) override {}
  void* stream() override { return handle; }
};

// Queues a step on every shard, and the exchange of its message if it makes one and has a `group`.
const char* run_step(Step step, const Shard* shards, int count, const char* group) {
  const bool sends = group && (step == kStatistics || step == kBackwardSums);
  const std::unique_ptr<GpuMessage> message(sends ? syncnorm_open_message(group, count) : nullptr);
  for (int rank = 0; rank < count; ++rank) {
    const Shard& s = shards[rank];
    DRIVER(cuCtxSetCurrent, s.context);
    const Index width = s.segments * s.channels;
    ExchangeRows rows = {};
    rows.size = count, rows.is_double = group && step <= kApply;
    rows.count = width * (step > kApply ? 2 : group ? 3 : 4);
    const size_t bytes = rows.count * (rows.is_double ? 8 : 4);

    Norm norm = norm_of(s);
    Map map = map_of(s, step);
    norm.shared = group;
    norm.moments = static_cast<float*>(buffer(s.stream, "moments", 4 * width * sizeof(float)));
    rows.message = norm.message = buffer(s.stream, "message", bytes);
    norm.total = rows.total = buffer(s.stream, group ? "total" : "message", bytes);
    Stream stream(s.stream);
    if (const char* error = syncnorm_run(step, norm, &map, 1, stream)) return error;
    if (!sends) continue;
    rows.table = static_cast<char*>(buffer(s.stream, "table", count * rows.row_bytes()));
    rows.fresh = static_cast<bool*>(s.fresh);
    if (const char* error = message->send(rank, rows, s.stream, s.delay_ms)) return error;
  }
  return sends ? message->deliver() : nullptr;
}

}  // namespace

EXPORT const char* run_layer(const Shard* shards, int count, const char* group, int repeats) {
  while (repeats--) {
    for (Step step : {kStatistics, kApply, kBackwardSums, kBackwardApply}) {
      if (const char* error = run_step(step, shards, count, group)) return error;
    }
  }
  return nullptr;
}

// The share of a launch's threads that have a row, on average over its steps. It needs no GPU.
EXPORT double share_at_work(const Shard* shard, int step, int multiprocessors, Index* blocks) {
  const Norm norm = norm_of(*shard);
  Map map = map_of(*shard, Step(step));
  choose_tiling(Step(step), norm, map, multiprocessors);
  const Packing packing = packing_for(norm, map);
  const Index rows = map.outer * map.inner / (packing == kVectorNCHW ? pack_size(norm) : 1);
  const Index columns = norm.channels / (packing == kVectorNHWC ? pack_size(norm) : 1);
  const Index height = kThreads / map.width, last = rows - (map.chunks - 1) * map.rows;
  const Index steps = (map.chunks - 1) * (map.rows / height) + divide_up(last, height);
  *blocks = norm.segments * map.tiles * map.chunks;
  return double(rows * columns) / (map.tiles * steps * kThreads);
}

}  // namespace syncnorm
