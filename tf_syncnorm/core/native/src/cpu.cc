// The four steps on a CPU. norm.h explains the steps and their arguments.
//
// See a segment of a map as a table, with a column for each channel and a row for each position
// (outer, inner). It is cut into *tiles* of columns and *chunks* of rows, and each pair of a tile
// and a chunk is a task for one thread:
//
//               tile 0     tile 1
//             +----------+----------+     A tile has `width` channels, and a chunk `rows` rows.
//    chunk 0  |  task 0  |  task 1  |
//             +----------+----------+     A step that sums leaves a partial sum for each chunk
//    chunk 1  |  task 2  |  task 3  |     of each channel, and `finish` adds those up.
//             +----------+----------+
//
// A task walks through its part in *strips*, which are elements that lie side by side in memory.
// The loop over a strip is the one that the compiler vectorises, so an index into a strip is called
// a *lane*, as in SIMD. Each lane has its own sums and coefficients. With channels a, b and c, a
// strip is:
//
//    channels last    | a b c |          one row of the tile,
//                     | a b c a b c |    or several rows, if the channels are too few to fill
//                     vectors
//    channels first   | a a a a a a |    part of one channel, since a tile is then one channel wide
//
// The tiling depends on the shape alone, so no result depends on the number of threads.
#include <sys/mman.h>

#include <cstdint>
#include <initializer_list>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "channels.h"
#include "host.h"

// A loop whose iterations are independent, which the compiler must vectorise.
#define EACH(i, size) _Pragma("omp simd") for (int i = 0; i < (size); ++i)

namespace syncnorm {
namespace {

// The most lanes in a strip. An array of them is 2 kB, so the dozen that a step uses fit in a
// core's first cache of 32 kB.
constexpr int kLanes = 512;
// With channels first, all lanes belong to one channel and must be merged at the end, so there are
// only enough to fill a few vectors.
constexpr int kChannelsFirstLanes = 64;
// The rounding error of a running sum grows with its length. So a lane adds this many values in
// float32, which is fast, and its sum is then *flushed* into a float64 total.
constexpr int kStripsPerFlush = 256;

// One value for each lane. A loop reads several of these at the same index. If they lay exactly 2
// kB apart, those reads would fall into the same few sets of the cache and evict each other. So
// each is longer by one cache line: 512 + 16 = 528 floats.
struct alignas(64) Lanes {
  float values[kLanes + 16];
  operator float*() { return values; }
};

// Calls `work(norm)`. The functions of channels.h branch on settings, such as whether there is a
// gamma, and those branches keep a loop over the channels from being vectorised. So for the usual
// settings, `work` is inlined with a copy of `norm` in which they are constants. The compiler then
// drops the branches.
template <class Work>
inline void specialise(const Norm& norm, Work work) {
  if (norm.sealed || norm.table_rows != 1 || !norm.gamma || !norm.beta) return work(norm);
  const auto with = [&](bool shared, bool moves) {
    Norm known = norm;
    known.sealed = false, known.table_rows = 1, known.own_row = 0, known.shared = shared;
    if (!moves) known.rate = nullptr;
    if (!known.gamma || !known.beta || (moves && !known.rate)) __builtin_unreachable();
    work(known);
  };
  if (norm.shared) return norm.rate ? with(true, true) : with(true, false);
  norm.rate ? with(false, true) : with(false, false);
}

// `at` is the index of its first element in the map, and `mask_at` that in the mask.
struct Strip {
  Index at, mask_at;
  int size;
};

// One tile by one chunk of one segment.
class Task {
 public:
  Task(const Norm& norm, const Map& map, Index number)
      : norm_(norm),
        map_(map),
        channels_last_(map.inner == 1),
        chunk_(number / map.tiles % map.chunks),
        segment_(number / map.tiles / map.chunks),
        channel_(number % map.tiles * map.width),
        width_(least<Index>(map.width, norm.channels - channel_)),
        lanes_(channels_last_ ? width_ * folded_rows()
                              : least<Index>(kChannelsFirstLanes, map.inner)) {}

  void statistics() {
    // The lanes' ShiftedSums, with an array for each field, as vector instructions need them.
    Lanes count, pivot, sum, sum_squares, buffer, flags;
    const auto lane = [&](int i) {
      return ShiftedSums<float>{count[i], pivot[i], sum[i], sum_squares[i]};
    };
    // Applies `how` to the sums of lane i. This is a function, because the compiler does not
    // vectorise a loop in whose own body a struct is declared.
    const auto change = [&](int i, auto how) {
      ShiftedSums<float> own = lane(i);
      how(own, i);
      count[i] = own.count, pivot[i] = own.pivot, sum[i] = own.sum,
      sum_squares[i] = own.sum_squares;
    };
    const auto change_all = [&](int size, auto how) { EACH(i, size) change(i, how); };
    // Once every lane has a pivot, a whole unmasked strip takes a short path, which updates only
    // the two sums. `uncounted` is the number of such strips that `settle` has yet to add to the
    // counts.
    int strips = 0, uncounted = 0;
    bool pivoted = false;
    const auto settle = [&] {
      EACH(i, lanes_) count[i] += uncounted;
      uncounted = 0;
    };
    accumulate<ShiftedSums<double>>(
        [&] {
          change_all(lanes_, [](auto& own, int) { own = {}; });
          strips = 0, pivoted = false;
        },
        [&](Strip strip) {
          const float *x = load(map_.x, strip, buffer), *unmasked = load_mask(strip, flags);
          const bool whole = !unmasked && strip.size == lanes_;
          if (whole && pivoted) {
            EACH(i, strip.size) {
              const float distance = x[i] - pivot[i];
              sum[i] += distance, sum_squares[i] += distance * distance;
            }
            ++uncounted;
          } else {
            settle();
            if (!unmasked) unmasked = fill(flags, strip.size, 1);
            change_all(strip.size,
                       [=](auto& own, int i) { own.include_if(unmasked[i] != 0, x[i]); });
            pivoted |= whole;
          }
          // The first pivot is just the first value, and may be an outlier. So it moves to the mean
          // early, and then often enough to follow a drift.
          if (++strips == 4 || strips % 16 == 0) {
            settle();
            change_all(lanes_, [](auto& own, int) { own.recentre(); });
          }
        },
        [&](int i) {
          if (uncounted) settle();
          return lane(i).widened();
        });
  }

  // The three steps other than the statistics. Memory limits their speed, so one loop does all the
  // work on a strip, and each tensor is read once. The activation, and whether there is a shortcut
  // (`added`) or a mask, are template arguments, so that the loop has no branches.
  template <Activation kind, bool added, bool masked>
  void run(Step step) {
    load_coefficients(step);
    Lanes buffers[6], sum, sum_dy_centred;
    const float *x, *shortcut, *dy, *unmasked;
    const auto open = [&](Strip strip) {
      x = load(map_.x, strip, buffers[0]);
      shortcut = added ? load(map_.shortcut, strip, buffers[1]) : nullptr;
      dy = step != kApply ? load(map_.dy, strip, buffers[2]) : nullptr;
      unmasked = masked ? load_mask(strip, buffers[3]) : nullptr;
    };
    const auto kept = [&](int i) { return !masked || unmasked[i] != 0; };
    // The activation's input, and its gradient. The backward steps compute z again from x, so the
    // tape need not keep it.
    const auto z = [&](int i) {
      const float normal = (x[i] - mean_[i]) * scale_[i] + shift_[i];
      return added ? normal + shortcut[i] : normal;
    };
    const auto dz = [&](int i) {
      return kind == kLinear ? dy[i] : activation_gradient(norm_, kind, dy[i], z(i), kept(i));
    };

    if (step == kApply) {
      walk([&](Strip strip) {
        open(strip);
        float* y = target(map_.out, strip, buffers[4]);
        EACH(i, strip.size) y[i] = kind == kLinear ? z(i) : activate(norm_, kind, z(i));
        store(map_.out, strip, y);
      });
    } else if (step == kBackwardSums) {
      accumulate<GradientSums<double>>(
          [&] { fill(sum, lanes_, 0), fill(sum_dy_centred, lanes_, 0); },
          [&](Strip strip) {
            open(strip);
            EACH(i, strip.size) {
              const float gradient = dz(i);
              sum[i] += gradient;
              sum_dy_centred[i] += gradient * centred(x[i], mean_[i], kept(i));
            }
          },
          [&](int i) { return GradientSums<double>{sum[i], sum_dy_centred[i]}; });
    } else {
      walk([&](Strip strip) {
        open(strip);
        float* dx = target(map_.out, strip, buffers[4]);
        float* dshortcut = added ? target(map_.dshortcut, strip, buffers[5]) : nullptr;
        EACH(i, strip.size) {
          const float gradient = dz(i), via_statistics = (x[i] - mean_[i]) * slope_[i] + offset_[i];
          dx[i] = gradient * scale_[i] + (kept(i) ? via_statistics : 0);
          if (added) dshortcut[i] = gradient;
        }
        store(map_.out, strip, dx);
        if (added) store(map_.dshortcut, strip, dshortcut);
      });
    }
  }

  template <Activation kind>
  void run(Step step) {
    if (map_.shortcut)
      return map_.mask ? run<kind, true, true>(step) : run<kind, true, false>(step);
    map_.mask ? run<kind, false, true>(step) : run<kind, false, false>(step);
  }

 private:
  // With channels last, how many rows make one strip. A row of few channels is too short for a
  // vectorised loop, so several are joined. Each lane must be set up and merged, which pays only if
  // it gets about 64 values. Rows can be joined only if the tile spans them whole, and no mask
  // gives each row a flag of its own.
  int folded_rows() const {
    if (map_.tiles > 1 || map_.mask) return 1;
    return least<Index>(divide_up(kLanes / 2, width_), 1 + map_.rows / 64);
  }

  // Calls `visit` on each strip of this task, in the order of memory.
  template <class Visit>
  void walk(Visit visit) {
    const Index inner = map_.inner, first = segment_ * map_.outer * inner;
    const Index end = first + least(map_.outer * inner, (chunk_ + 1) * map_.rows);
    Index row = first + chunk_ * map_.rows, outer = row / inner, within = row % inner;
    const Index fold = lanes_ / width_;
    while (row < end) {
      const Index at = (outer * norm_.channels + channel_) * inner + within;
      const int rows =
          least(channels_last_ ? fold : least<Index>(lanes_, inner - within), end - row);
      visit(Strip{at, map_.mask_has_channels ? at : row, rows * width_});
      row += rows, within += rows;
      if (within >= inner) outer += channels_last_ ? rows : 1, within = 0;
    }
  }

  // Sums over this task, and writes the partial sum of each of its channels. `clear` resets the
  // lanes, `visit` adds a strip to them, and `result(i)` gives lane i in float64 for a flush.
  template <class Partial, class Clear, class Visit, class Result>
  void accumulate(Clear clear, Visit visit, Result result) {
    Partial totals[kLanes];
    for (int i = 0; i < width_; ++i) totals[i] = {};
    const auto flush = [&] {
      for (int first = 0; first < lanes_; first += width_) {
        for (int i = 0; i < width_; ++i) totals[i].add(result(first + i));
      }
    };
    int strips = 0;
    clear();
    walk([&](Strip strip) {
      if (strips++ == kStripsPerFlush) flush(), clear(), strips = 1;
      visit(strip);
    });
    flush();
    for (int i = 0; i < width_; ++i) {
      const Index at = segment_ * norm_.channels + channel_ + i;
      static_cast<Partial*>(norm_.partials)[at * norm_.chunks + map_.first_chunk + chunk_] =
          totals[i];
    }
  }

  // Fills each lane with the coefficients of its channel.
  __attribute__((flatten, noinline)) void load_coefficients(Step step) {
    // The loop is vectorised only if it is inlined with `step` and `writes_outputs` as constants.
    const auto each_channel = [&](Step step, bool writes_outputs) {
      specialise(norm_, [&](const Norm& norm) {
        const Index segment = segment_, first = channel_, width = width_;
        const auto set = [&](Index i) {
          const Coefficients own = coefficients(step, norm, segment, first + i, writes_outputs);
          mean_.values[i] = own.mean, scale_.values[i] = own.scale, shift_.values[i] = own.shift;
          slope_.values[i] = own.slope, offset_.values[i] = own.offset;
        };
        EACH(i, width) set(i);
      });
    };
    if (step == kBackwardSums) each_channel(kBackwardSums, false);
    if (step == kBackwardApply) each_channel(kBackwardApply, map_.first_chunk + chunk_ == 0);
    if (step == kApply) {
      map_.first_chunk + chunk_ == 0 ? each_channel(kApply, true) : each_channel(kApply, false);
    }
    for (float* lanes : {+mean_, +scale_, +shift_, +slope_, +offset_}) {
      for (int i = width_; i < lanes_; ++i) lanes[i] = lanes[i - width_];
    }
  }

  static float* fill(float* lanes, int size, float value) {
    EACH(i, size) lanes[i] = value;
    return lanes;
  }

  const float* load_mask(Strip strip, float* buffer) const {
    if (!map_.mask) return nullptr;
    const auto* mask = reinterpret_cast<const unsigned char*>(map_.mask) + strip.mask_at;
    if (channels_last_ && !map_.mask_has_channels) return fill(buffer, strip.size, *mask);
    EACH(i, strip.size) buffer[i] = mask[i];
    return buffer;
  }

  // A strip as float32. Half precision is widened into `buffer`, and float32 is read where it lies.
  const float* load(const void* tensor, Strip strip, float* buffer) const {
    if (norm_.type == kFloat32) return static_cast<const float*>(tensor) + strip.at;
    const auto* bits = static_cast<const unsigned short*>(tensor) + strip.at;
    if (norm_.type == kBfloat16) {
      EACH(i, strip.size) buffer[i] = Bfloat16{bits[i]};
      return buffer;
    }
    int i = 0;
#ifdef __F16C__
    for (; i + 8 <= strip.size; i += 8) {
      const __m128i pack = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + i));
      _mm256_storeu_ps(buffer + i, _mm256_cvtph_ps(pack));
    }
#endif
    for (; i < strip.size; ++i) buffer[i] = Float16{bits[i]};
    return buffer;
  }

  // Where a step writes a strip as float32: into the tensor itself, or into `buffer`, from which
  // `store` then narrows it to half precision.
  float* target(void* tensor, Strip strip, float* buffer) const {
    return norm_.type == kFloat32 ? static_cast<float*>(tensor) + strip.at : buffer;
  }

  void store(void* tensor, Strip strip, const float* values) const {
    if (norm_.type == kFloat32) return;
    if (norm_.type == kBfloat16) {
      Bfloat16* out = static_cast<Bfloat16*>(tensor) + strip.at;
      EACH(i, strip.size) out[i] = values[i];
    } else {
      Float16* out = static_cast<Float16*>(tensor) + strip.at;
      int i = 0;
#ifdef __F16C__
      for (; i + 8 <= strip.size; i += 8) {
        const __m128i pack = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), 0);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), pack);
      }
#endif
      for (; i < strip.size; ++i) out[i] = values[i];
    }
  }

  // These are copies. Were they references, the compiler would have to assume that a store to an
  // output may change them, and would read them again in every iteration.
  const Norm norm_;
  const Map map_;
  const bool channels_last_;
  const Index chunk_, segment_, channel_;
  const int width_, lanes_;
  Lanes mean_, scale_, shift_, slope_, offset_;
};

// The `Reducer` of channels.h for a thread that finishes a unit alone.
struct OneThread {
  static constexpr int rank = 0, size = 1;
  template <class T>
  T total(T value) const {
    return value;
  }
};

// Sets the tiles and chunks of the diagram at the top.
void choose_tiling(const Norm& norm, Map& map) {
  const Index rows = map.outer * map.inner;
  // A batch norm's map with few rows has only one chunk, so narrower tiles are the only way to give
  // work to more threads.
  const int lanes = norm.segments == 1 && rows < kStripsPerFlush ? kLanes / 2 : kLanes;
  map.tiles = divide_up(norm.channels, map.inner == 1 ? lanes : 1);
  // The tiles are equally wide, in whole vectors of 8 floats.
  map.width = least(norm.channels, divide_up(divide_up(norm.channels, map.tiles), 8) * 8);
  if (map.inner != 1) map.width = 1;
  map.tiles = divide_up(norm.channels, map.width);
  // Each chunk has partial sums to write and add up, so it should have about a flush's worth of
  // strips. And about 64 tasks in all keep a machine's threads evenly busy.
  const Index most_chunks =
      1 + rows / (map.inner == 1 ? kStripsPerFlush : kStripsPerFlush * kChannelsFirstLanes);
  map.chunks = least(most_chunks, divide_up(64, map.tiles * (norm.segments ? norm.segments : 1)));
  map.rows = divide_up(rows, map.chunks);
}

// A large output is usually fresh from the system, so the first write to each page of 4 kB faults.
// Those faults take longer than the arithmetic. With pages of 2 MB there are 512 times fewer.
void ask_for_huge_pages([[maybe_unused]] void* tensor, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(tensor);
  const std::uintptr_t first = (start + kPage - 1) / kPage * kPage;
  const std::uintptr_t end = (start + bytes) / kPage * kPage;
  if (tensor && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Adds up the partial sums of the units from `first` to `end`.
__attribute__((flatten)) void finish(Step step, const Norm& norm, Index first, Index end) {
  const auto each_unit = [&](const Norm known) {
    if (step == kStatistics) {
      for (Index unit = first; unit < end; ++unit) finish_statistics(known, unit, OneThread{});
    } else {
      for (Index unit = first; unit < end; ++unit) finish_backward_sums(known, unit, OneThread{});
    }
  };
  // A small map is one chunk, and there this stage is a large share of the step. As in
  // `specialise`, constants let the compiler drop two divisions and several loops for each channel.
  if (norm.chunks != 1 || norm.table_rows != 1) return each_unit(norm);
  Norm known = norm;
  known.chunks = known.table_rows = 1, known.own_row = 0;
  if (norm.group_size != 1 || norm.segments != 1) return each_unit(known);
  known.group_size = known.segments = 1;
  each_unit(known);
}

// `coefficients` checks the total's header for each channel, which suits a GPU, where each has a
// thread. A CPU checks it once, here. If it is right, `norm` is changed to describe a message with
// no header. If not, `norm` stays, and each channel finds the fault and gives NaN.
void check_header_once(Step step, Norm& norm) {
  const bool backward = step == kBackwardApply;
  if (!(backward ? headers_match<float>(norm, true) : headers_match<double>(norm, false))) return;
  *norm.matched = true, norm.sealed = false;
  norm.total = static_cast<const char*>(norm.total) + kHeaderSize * (backward ? 4 : 8);
}

template <class Work>
void parallel_for(Host& host, Index tasks, Index cost, Work work) {
  host.parallel_for(
      tasks, cost, [](void* state, Index task) { (*static_cast<Work*>(state))(task); }, &work);
}

}  // namespace

EXPORT const char* syncnorm_run(Step step, Norm& norm, Map* maps, int count, Host& host) {
  for (Map* map = maps; map < maps + count; ++map) {
    choose_tiling(norm, *map);
    map->first_chunk = norm.chunks, norm.chunks += map->chunks;
  }
  const bool sums = step == kStatistics || step == kBackwardSums;
  if (norm.sealed && !sums) check_header_once(step, norm);
  if (sums && !(norm.partials = host.scratch(partial_bytes(step, norm)))) return "out of memory";
  for (Map* map = maps; map < maps + count; ++map) {
    const Index elements = norm.segments * map->outer * norm.channels * map->inner;
    for (void* output : {map->out, map->dshortcut}) {
      ask_for_huge_pages(output, elements * (norm.type == kFloat32 ? 4 : 2));
    }
    const Index tasks = norm.segments * map->chunks * map->tiles;
    // Setting a task up costs about as much as 32 rows.
    parallel_for(host, tasks, (map->rows + 32) * map->width, [&](Index number) {
      Task task(norm, *map, number);
      if (step == kStatistics) return task.statistics();
      if (norm.activation == kLinear) task.run<kLinear>(step);
      if (norm.activation == kRectifier) task.run<kRectifier>(step);
      if (norm.activation == kSwish) task.run<kSwish>(step);
    });
  }
  if (!sums) return nullptr;
  const Index units = finishing_units(step, norm), each = divide_up(kLanes / 2, norm.group_size);
  parallel_for(
      host, divide_up(units, each), 10 * each * norm.group_size * norm.chunks,
      [&](Index task) { finish(step, norm, task * each, least(units, (task + 1) * each)); });
  return nullptr;
}

}  // namespace syncnorm
