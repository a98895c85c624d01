// Cuts maps into blocks, and chooses the kernels of gpu.cu for them.
#include "gpu.h"

#include <algorithm>
#include <cstdint>

#include "channels.h"
#include "launch.h"

namespace syncnorm {
namespace {

const std::string kSteps[] = {"statistics", "apply", "backward_sums", "backward_apply"};
const std::string kTypes[] = {"_float", "_Float16", "_Bfloat16"};
const std::string kPackings[] = {"_kScalar", "_kVectorNHWC", "_kVectorNCHW"};

int pack_size(const Norm& norm) { return kPackBytes / (norm.type == kFloat32 ? 4 : 2); }

Packing packing_for(const Norm& norm, const Map& map) {
  const void* tensors[] = {map.x, map.shortcut, map.dy, map.mask, map.out, map.dshortcut};
  for (const void* tensor : tensors) {
    if (reinterpret_cast<std::uintptr_t>(tensor) % kPackBytes) return kScalar;
  }
  if (map.inner == 1) return norm.channels % pack_size(norm) ? kScalar : kVectorNHWC;
  return map.inner % pack_size(norm) ? kScalar : kVectorNCHW;
}

// Sets the tiles and chunks of gpu.h.
void choose_tiling(Step step, const Norm& norm, Map& map, int multiprocessors) {
  const Packing packing = packing_for(norm, map);
  const Index channels_each = packing == kVectorNHWC ? pack_size(norm) : 1;
  const Index columns = norm.channels / channels_each, segments = std::max(norm.segments, 1LL);
  const Index run = map.inner / (packing == kVectorNCHW ? pack_size(norm) : 1),
              rows = map.outer * run;

  // Each multiprocessor is filled a few times, so that little of the GPU idles in the last wave. A
  // block that sums has more to do as it ends, so there are fewer of those.
  const Index waves = step == kApply || step == kBackwardApply ? 4 : 2;
  const Index threads = waves * multiprocessors * kResidentBlocks * kThreads;
  // A thread gets enough rows to repay its start, and few enough to add them in float32.
  const Index rows_per_thread =
      std::clamp(divide_up(segments * columns * rows, threads), 4LL, 256LL);

  // The narrowest tile in which a warp still reads whole cache lines. Short columns would leave
  // most of its threads with few rows or none, so they get a wider and lower one. A column of less
  // than 16 threads reads short pieces, which is only better than to stand idle.
  Index width = packing == kVectorNHWC ? 8 : run < kLongRun ? 32 : 1;
  for (; width * channels_each < kThreads; width *= 2) {
    const Index height = kThreads / width;
    if (rows >= (height > 16 ? rows_per_thread : 1) * height) break;
  }
  map.tiles = divide_up(columns, width);
  map.width = divide_up(columns, map.tiles);

  const Index height = kThreads / map.width, steps = std::max(divide_up(rows, height), 1LL);
  map.rows =
      divide_up(steps, divide_up(steps, rows_per_thread)) * height;  // Chunks of even lengths.
  map.chunks = std::max(divide_up(rows, map.rows), 1LL);
}

}  // namespace

EXPORT const char* syncnorm_run(Step step, Norm& norm, Map* maps, int count, Host& host) {
  const auto enqueue = [&](const std::string& kernel, Index blocks, int threads, Map& map) {
    if (blocks > INT32_MAX) return "too many samples and channels for one launch";
    void* arguments[] = {&norm, &map};
    return blocks ? launch(kernel, blocks, threads, arguments, host.stream()) : nullptr;
  };
  int multiprocessors;
  if (const char* error = count_multiprocessors(multiprocessors)) return error;
  for (Map* map = maps; map < maps + count; ++map) {
    choose_tiling(step, norm, *map, multiprocessors);
    map->first_chunk = norm.chunks, norm.chunks += map->chunks;
  }
  const bool sums = step == kStatistics || step == kBackwardSums;
  if (sums && !(norm.partials = host.scratch(partial_bytes(step, norm)))) return "out of memory";
  for (Map* map = maps; map < maps + count; ++map) {
    const std::string kernel =
        kSteps[step] + kTypes[norm.type] + kPackings[packing_for(norm, *map)];
    const char* error = enqueue(kernel, norm.segments * map->chunks * map->tiles, kThreads, *map);
    if (error) return error;
  }
  if (!sums) return nullptr;
  return enqueue("finishing_" + kSteps[step], finishing_units(step, norm), kFinishingThreads,
                 *maps);
}

}  // namespace syncnorm
