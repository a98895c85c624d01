// The four steps on a CPU. A task walks its part of a map in strips of neighbouring elements, and
// keeps sums and coefficients for each place in a strip, its lane. The compiler vectorises over
// the lanes. How a map is cut depends on its shape alone, so no result depends on the threads.
#include <sys/mman.h>

#include <cstdint>
#include <initializer_list>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "channels.h"
#include "host.h"

#define EACH(i, size) _Pragma("omp simd") for (int i = 0; i < (size); ++i)

namespace syncnorm {
namespace {

constexpr int kLanes = 512;              // With channels last, the lanes run over the channels.
constexpr int kChannelsFirstLanes = 64;  // Otherwise all lanes belong to one.
constexpr int kStripsPerFlush = 256;     // The strips that are added in float32.

// The odd size keeps several of these from competing for the same sets of the cache.
struct alignas(64) Lanes {
  float values[kLanes + 16];
  operator float*() { return values; }
};

// The work on a channel asks many questions whose answers are the same for all channels. In each
// branch here the compiler knows the answers, so `work` is compiled to straight, vectorised code.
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

struct Strip {
  Index at, mask_at;
  int size;
};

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
    Lanes count, pivot, sum, sum_squares, buffer, flags;
    const auto lane = [&](int i) {
      return ShiftedSums<float>{count[i], pivot[i], sum[i], sum_squares[i]};
    };
    // A struct that is declared in the loop itself would keep it from being vectorised.
    const auto change = [&](int i, auto how) {
      ShiftedSums<float> own = lane(i);
      how(own, i);
      count[i] = own.count, pivot[i] = own.pivot, sum[i] = own.sum,
      sum_squares[i] = own.sum_squares;
    };
    const auto change_all = [&](int size, auto how) { EACH(i, size) change(i, how); };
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
          // The first pivot may be an outlier.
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

  // One loop does all of a step's work on a strip, so that its tensors stream from memory together.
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
    // What the activation gets, and its gradient.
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
  // With few channels, several rows make one strip, if there are enough to repay its lanes.
  int folded_rows() const {
    if (map_.tiles > 1 || map_.mask) return 1;
    return least<Index>(divide_up(kLanes / 2, width_), 1 + map_.rows / 64);
  }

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

  // A run starts with `clear`, and ends with each lane's `result` joining its channel's partial
  // sum.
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

  // Half precision passes through `buffer`, and float32 is used where it lies.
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

  float* target(void* tensor, Strip strip, float* buffer) const {
    return norm_.type == kFloat32 ? static_cast<float*>(tensor) + strip.at : buffer;
  }

  void store(void* tensor, Strip strip, const float* values) const {
    if (norm_.type == kFloat32) {
      float* out = static_cast<float*>(tensor) + strip.at;
      if (out != values) __builtin_memcpy(out, values, strip.size * sizeof(float));
    } else if (norm_.type == kBfloat16) {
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

  const Norm norm_;  // Copies, which the compiler knows that no store can change.
  const Map map_;
  const bool channels_last_;
  const Index chunk_, segment_, channel_;
  const int width_, lanes_;
  Lanes mean_, scale_, shift_, slope_, offset_;
};

struct OneThread {
  static constexpr int rank = 0, size = 1;
  template <class T>
  T total(T value) const {
    return value;
  }
};

// A row is one place (outer, inner), in all channels.
void choose_tiling(const Norm& norm, Map& map) {
  const Index rows = map.outer * map.inner;
  // A batch norm's map with few rows would otherwise be one task, and so work for one thread.
  const int lanes = norm.segments == 1 && rows < kStripsPerFlush ? kLanes / 2 : kLanes;
  map.tiles = divide_up(norm.channels, map.inner == 1 ? lanes : 1);
  map.width = least(norm.channels, divide_up(divide_up(norm.channels, map.tiles), 8) * 8);
  if (map.inner != 1) map.width = 1;
  map.tiles = divide_up(norm.channels, map.width);
  const Index most_chunks =
      1 + rows / (map.inner == 1 ? kStripsPerFlush : kStripsPerFlush * kChannelsFirstLanes);
  map.chunks = least(most_chunks, divide_up(64, map.tiles * (norm.segments ? norm.segments : 1)));
  map.rows = divide_up(rows, map.chunks);
}

// A large output is fresh from the system, and to fault it in by small pages takes longer than to
// compute it.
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
  // A small map is one chunk. To know that spares each channel two divisions and several loops.
  if (norm.chunks != 1 || norm.table_rows != 1) return each_unit(norm);
  Norm known = norm;
  known.chunks = known.table_rows = 1, known.own_row = 0;
  if (norm.group_size != 1 || norm.segments != 1) return each_unit(known);
  known.group_size = known.segments = 1;
  each_unit(known);
}

// Each channel would check the header of the total for itself, as on a GPU. If the header is right,
// they are shown the total without it.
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
