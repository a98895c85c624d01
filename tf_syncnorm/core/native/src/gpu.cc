// The host's side of the four steps on a GPU. It chooses the packing and the tiling of each map
// (gpu.h has the diagram), and launches the kernel of gpu.cu that fits them.
#include "gpu.h"

#include <algorithm>
#include <cstdint>

#include "channels.h"
#include "launch.h"

namespace syncnorm {
namespace {

// The three parts of a kernel's name, in the order of the enums Step, Type and Packing.
const std::string kSteps[] = {"statistics", "apply", "backward_sums", "backward_apply"};
const std::string kTypes[] = {"_float", "_Float16", "_Bfloat16"};
const std::string kPackings[] = {"_kScalar", "_kVectorNHWC", "_kVectorNCHW"};

int pack_size(const Norm& norm) { return kPackBytes / (norm.type == kFloat32 ? 4 : 2); }

// A vector load needs an aligned address, and a pack must not straddle two pixels (channels last)
// or two channels (channels first).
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

  // A *wave* is as many blocks as the GPU holds at once. With only one, the multiprocessors that
  // finish first would idle until the last has. So the work is spread over a few waves. A block
  // that sums ends with a reduction, which makes small blocks dearer, so those steps get fewer. On
  // an H100, with 132 multiprocessors, this aims at 4 * 132 * 2 = 1056 blocks for a step that
  // applies, and at 528 for one that sums.
  const Index waves = step == kApply || step == kBackwardApply ? 4 : 2;
  const Index threads = waves * multiprocessors * kResidentBlocks * kThreads;
  // With fewer than 4 rows, a thread would spend its time on setting up. With more than 256, the
  // rounding error of its float32 sums would show.
  const Index rows_per_thread =
      std::clamp(divide_up(segments * columns * rows, threads), 4LL, 256LL);

  // A narrow tile has few channels to set up and to write sums for, so start with the narrowest in
  // which a warp still reads whole cache lines: 8 packs of 16 bytes, 32 single elements, or one
  // column if that is contiguous.
  //
  // A narrow block is tall, though, and in a map with few rows most of its threads would have
  // nothing to do. So the tile is widened until the rows fill it. Down to a height of 16, each
  // thread should get its `rows_per_thread`. Below that, a column's threads read only short pieces
  // of memory, so the tile is widened further only if threads would otherwise have no row at all.
  // No GPU has timed that limit of 16. At the end the tiles are made equally wide, so that none is
  // nearly empty, even if a row of a tile then fills less than a cache line.
  Index width = packing == kVectorNHWC ? 8 : run < kLongRun ? 32 : 1;
  for (; width * channels_each < kThreads; width *= 2) {
    const Index height = kThreads / width;
    if (rows >= (height > 16 ? rows_per_thread : 1) * height) break;
  }
  map.tiles = divide_up(columns, width);
  map.width = divide_up(columns, map.tiles);

  const Index height = kThreads / map.width, steps = std::max(divide_up(rows, height), 1LL);
  // The chunks get about equal lengths, each a multiple of the block's height.
  map.rows = divide_up(steps, divide_up(steps, rows_per_thread)) * height;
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
