// The four steps on a GPU, in the tiles and chunks of gpu.h, and the two kernels of the exchange.
// No sum is atomic, so every run gives the same bits.
//
// All of this file runs on the device. NVRTC is told to take each function for `__device__`, so
// that norm.h and channels.h can serve a CPU too.
#include "channels.h"
#include "gpu.h"

#ifdef __CUDA_ARCH__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif
#define EACH(i, size) UNROLLED for (int i = 0; i < (size); ++i)

namespace syncnorm {

// Adds the values of the `height` threads of each column, and leaves the sums with the top one. In
// each round the lower half of the rows hands its values to the upper half.
template <int Threads, class T, int Count>
void add_column(T (&values)[Count], int row, int column, int height, int width) {
  __shared__ T lower[Count][Threads / 2];
  for (int rows = height; rows > 1; rows = (rows + 1) / 2) {
    const int upper = (rows + 1) / 2;
    if (row >= upper && row < rows)
      EACH(i, Count) lower[i][(row - upper) * width + column] = values[i];
    __syncthreads();
    if (row < rows - upper) EACH(i, Count) values[i].add(lower[i][row * width + column]);
    __syncthreads();
  }
}

// Memory as it was loaded. A warp stalls at the first instruction that reads a load's result, and
// the compiler splits a load of 16-bit elements into its elements at once. It leaves 32-bit words
// alone, so with these the loads of several rows are in flight together.
template <int Bytes>
struct alignas(Bytes) Raw {
  unsigned words[Bytes / 4];
};
template <>
struct Raw<2> {
  unsigned short words[1];
};
template <>
struct Raw<1> {
  unsigned char words[1];
};

struct BlockReducer {
  int rank = threadIdx.x, size = kFinishingThreads;

  template <class T>
  T total(T value) const {
    __shared__ T result;
    T values[] = {value};
    add_column<kFinishingThreads>(values, rank, 0, size, 1);
    if (rank == 0) result = values[0];
    __syncthreads();
    return result;
  }
};

template <class T, Packing packing>
class Column {
  static constexpr int kSize = packing == kScalar ? 1 : kPackBytes / sizeof(T);
  static constexpr int kChannels = packing == kVectorNHWC ? kSize : 1;

  struct alignas(kSize * sizeof(T)) Pack {
    T values[kSize];
  };
  struct RawRow {
    Index at;
    Raw<sizeof(Pack)> x, shortcut, dy;
    Raw<kSize> mask;
  };
  struct Row {
    Index at;
    unsigned unmasked;  // A bit for each element.
    float x[kSize], shortcut[kSize], dy[kSize];
  };

 public:
  // The steps that write take the blocks backwards, since the cache still holds the last ones.
  Column(const Norm& norm, const Map& map, Step step) : norm_(norm), map_(map) {
    const bool backwards = step == kApply || step == kBackwardApply;
    const unsigned block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned tiles = map.tiles, chunks = map.chunks;
    chunk_ = block / tiles % chunks, segment_ = block / tiles / chunks;
    first_channel_ = Index(block % tiles) * map.width * kChannels;
    height_ = kThreads / map.width;
    if (packing != kVectorNHWC && map.inner / kSize >= kLongRun) {
      column_ = threadIdx.x / height_, row_ = threadIdx.x % height_;
    } else {
      row_ = threadIdx.x / map.width, column_ = threadIdx.x % map.width;
    }
    if (column_ >= map.width) row_ = height_, column_ = 0;  // A spare thread, below all rows.
    channel_ = first_channel_ + column_ * kChannels;
  }

  void statistics() {
    ShiftedSums<float> sums[kChannels] = {};
    bool pivoted = false;
    walk<kStatistics, 4>(
        [&](const Row& in) {
          if (pivoted) {
            EACH(i, kSize) sums[i % kChannels].include(in.x[i]);
          } else {
            EACH(i, kSize) sums[i % kChannels].include_if(in.unmasked >> i & 1, in.x[i]);
            pivoted = !map_.mask;
          }
        },
        [&] {
          EACH(i, kChannels)
          sums[i].recentre();
        });
    write_partials<ShiftedSums<double>>(sums);
  }

  void apply() {
    Coefficients own[kChannels];
    load_coefficients(kApply, own);
    walk<kApply, 4>(
        [&](const Row& in) {
          float y[kSize];
          normalize(in, own, y);
          if (norm_.activation == kRectifier)
            EACH(i, kSize) y[i] = activate(norm_, kRectifier, y[i]);
          if (norm_.activation == kSwish) EACH(i, kSize) y[i] = activate(norm_, kSwish, y[i]);
          store(map_.out, in.at, y);
        },
        [] {});
  }

  void backward_sums() {
    Coefficients own[kChannels];
    load_coefficients(kBackwardSums, own);
    GradientSums<float> sums[kChannels] = {};
    walk<kBackwardSums, 2>(
        [&](const Row& in) {
          float dy[kSize];
          gradient_of_z(in, own, dy);
          EACH(i, kSize) {
            const float x = centred(in.x[i], own[i % kChannels].mean, in.unmasked >> i & 1);
            sums[i % kChannels].add({dy[i], dy[i] * x});
          }
        },
        [] {});
    write_partials<GradientSums<double>>(sums);
  }

  void backward_apply() {
    Coefficients own[kChannels];
    load_coefficients(kBackwardApply, own);
    walk<kBackwardApply, 2>(
        [&](const Row& in) {
          float dy[kSize], dx[kSize];
          gradient_of_z(in, own, dy);
          if (map_.dshortcut) store(map_.dshortcut, in.at, dy);
          EACH(i, kSize) {
            const Coefficients& c = own[i % kChannels];
            const float via_statistics = (in.x[i] - c.mean) * c.slope + c.offset;
            dx[i] = dy[i] * c.scale + (in.unmasked >> i & 1 ? via_statistics : 0);
          }
          store(map_.out, in.at, dx);
        },
        [] {});
  }

 private:
  bool has_column() const { return row_ < height_ && channel_ < norm_.channels; }

  // Loads a batch of rows before it uses any, to keep the memory busy. Indices count packs.
  template <Step step, int InFlight, class Use, class After>
  void walk(Use use, After after_rows) const {
    if (!has_column()) return;
    const Index run = packing == kVectorNHWC ? 1 : map_.inner / kSize, rows = map_.outer * run;
    const Index stride = norm_.channels / kChannels * run;
    const Index first = segment_ * rows, end = first + least(rows, (chunk_ + 1) * map_.rows);
    Index row = first + chunk_ * map_.rows + row_, within = row % run;
    Index at = row / run * stride + channel_ / kChannels * run + within;
    const Index jump = height_ / run * stride + height_ % run, rest = height_ % run;
    while (row < end) {
      RawRow loaded[InFlight];
      EACH(i, InFlight) {
        if (row + i * height_ < end) loaded[i] = load<step>(at, row + i * height_);
        at += jump, within += rest;
        if (within >= run) within -= run, at += stride - run;
      }
      EACH(i, InFlight) if (row + i * height_ < end) use(unpack<step>(loaded[i]));
      after_rows();
      row += InFlight * height_;
    }
  }

  bool one_flag_for_a_pack() const { return packing == kVectorNHWC && !map_.mask_has_channels; }

  template <Step step>
  RawRow load(Index at, Index row) const {
    RawRow in = {at, read<sizeof(Pack)>(map_.x, at), {}, {}, {}};
    if (step != kStatistics && map_.shortcut) in.shortcut = read<sizeof(Pack)>(map_.shortcut, at);
    if (step == kBackwardSums || step == kBackwardApply) in.dy = read<sizeof(Pack)>(map_.dy, at);
    if (step == kApply || !map_.mask) return in;
    if (one_flag_for_a_pack()) {
      in.mask.words[0] = read<1>(map_.mask, row).words[0];
    } else {
      in.mask = read<kSize>(map_.mask, map_.mask_has_channels ? at : row);
    }
    return in;
  }

  template <int Bytes>
  static Raw<Bytes> read(const void* tensor, Index at) {
    return static_cast<const Raw<Bytes>*>(tensor)[at];
  }

  template <Step step>
  Row unpack(const RawRow& raw) const {
    Row in = {raw.at, ~0u, {}, {}, {}};
    EACH(i, kSize) {
      in.x[i] = element(raw.x, i), in.dy[i] = element(raw.dy, i);
      in.shortcut[i] = element(raw.shortcut, i);
    }
    if (step == kApply || !map_.mask) return in;
    if (one_flag_for_a_pack()) {
      in.unmasked = raw.mask.words[0] ? ~0u : 0;
    } else {
      in.unmasked = 0;
      EACH(i, kSize) in.unmasked |= (raw.mask.words[i / 4] >> i % 4 * 8 & 1) << i;
    }
    return in;
  }

  static float element(const Raw<sizeof(Pack)>& raw, int i) {
    if constexpr (sizeof(T) == 4) {
      return from_bits(raw.words[i]);
    } else {
      return T{static_cast<unsigned short>(raw.words[i / 2] >> i % 2 * 16)};
    }
  }

  static void store(void* tensor, Index at, const float* values) {
    Pack pack;
    EACH(i, kSize) pack.values[i] = values[i];
    static_cast<Pack*>(tensor)[at] = pack;
  }

  // Each of the tile's channels is worked out by one thread.
  void load_coefficients(Step step, Coefficients* own) const {
    __shared__ Coefficients tile[kThreads];
    const Index channel = first_channel_ + threadIdx.x;
    if (int(threadIdx.x) < map_.width * kChannels && channel < norm_.channels) {
      const bool writes_outputs = map_.first_chunk + chunk_ == 0;
      tile[threadIdx.x] = coefficients(step, norm_, segment_, channel, writes_outputs);
    }
    __syncthreads();
    EACH(i, kChannels) own[i] = tile[channel_ - first_channel_ + i];
  }

  // What the activation gets.
  void normalize(const Row& in, const Coefficients* own, float* z) const {
    EACH(i, kSize) {
      const Coefficients& c = own[i % kChannels];
      z[i] = (in.x[i] - c.mean) * c.scale + c.shift;
    }
    if (map_.shortcut) EACH(i, kSize) z[i] += in.shortcut[i];
  }

  // The gradient of what the activation got.
  void gradient_of_z(const Row& in, const Coefficients* own, float* dy) const {
    EACH(i, kSize) dy[i] = in.dy[i];
    if (norm_.activation == kLinear) return;
    float z[kSize];
    normalize(in, own, z);
    if (norm_.activation == kRectifier) {
      EACH(i, kSize)
      dy[i] = activation_gradient(norm_, kRectifier, dy[i], z[i], in.unmasked >> i & 1);
    } else {
      EACH(i, kSize) dy[i] = activation_gradient(norm_, kSwish, dy[i], z[i], in.unmasked >> i & 1);
    }
  }

  template <class Partial, class Sums>
  void write_partials(Sums (&sums)[kChannels]) const {
    add_column<kThreads>(sums, row_, column_, height_, map_.width);
    if (row_ != 0 || !has_column()) return;
    EACH(i, kChannels) {
      const Index at = segment_ * norm_.channels + channel_ + i;
      static_cast<Partial*>(norm_.partials)[at * norm_.chunks + map_.first_chunk + chunk_] =
          sums[i].widened();
    }
  }

  const Norm& norm_;
  const Map& map_;
  Index segment_, chunk_, first_channel_, channel_;
  int height_, row_, column_;
};

// The kernel's name, such as `apply_Float16_kAcross`, is how gpu.cc finds it.
#define KERNEL(name, step, T, packing)                                    \
  extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) \
      name##_##T##_##packing(const Norm norm, const Map map) {            \
    Column<T, packing>(norm, map, step).name();                           \
  }
#define STEPS(T, packing)                          \
  KERNEL(statistics, kStatistics, T, packing)      \
  KERNEL(apply, kApply, T, packing)                \
  KERNEL(backward_sums, kBackwardSums, T, packing) \
  KERNEL(backward_apply, kBackwardApply, T, packing)
#define PACKINGS(T) STEPS(T, kScalar) STEPS(T, kVectorNHWC) STEPS(T, kVectorNCHW)

PACKINGS(float)
PACKINGS(Float16)
PACKINGS(Bfloat16)

extern "C" __global__ void finishing_statistics(const Norm norm, const Map) {
  finish_statistics(norm, blockIdx.x, BlockReducer{});
}

extern "C" __global__ void finishing_backward_sums(const Norm norm, const Map) {
  finish_backward_sums(norm, blockIdx.x, BlockReducer{});
}

// The exchange has a thread for each value of a message.

template <class Real>
Real& value_in(const ExchangeRows& rows, int rank, Index at) {
  return reinterpret_cast<Real*>(rows.table + rank * rows.row_bytes() + sizeof rows.turn)[at];
}

inline Index& turn_of(const ExchangeRows& rows, int rank) {
  return *reinterpret_cast<Index*>(rows.table + rank * rows.row_bytes());
}

// The message goes into the first row of this GPU's table, so that one copy takes it and its turn.
template <class Real>
void stamp(const ExchangeRows& rows, Index at) {
  if (at == 0) turn_of(rows, 0) = rows.turn;
  if (at < rows.count) value_in<Real>(rows, 0, at) = static_cast<const Real*>(rows.message)[at];
}

// Every GPU adds in the order of the ranks, so all get the same bits.
template <class Real>
void add(const ExchangeRows& rows, Index at) {
  bool fresh = true;
  for (int rank = 0; rank < rows.size; ++rank) fresh &= turn_of(rows, rank) == rows.turn;
  if (at == 0 && !fresh) *rows.fresh = false;
  if (at >= rows.count) return;
  Real sum = value_in<Real>(rows, 0, at);
  for (int rank = 1; rank < rows.size; ++rank) sum += value_in<Real>(rows, rank, at);
  static_cast<Real*>(rows.total)[at] = fresh ? sum : not_a_number();
}

extern "C" __global__ void stamp_row(const ExchangeRows rows) {
  const Index at = Index(blockIdx.x) * kThreads + threadIdx.x;
  rows.is_double ? stamp<double>(rows, at) : stamp<float>(rows, at);
}

extern "C" __global__ void add_rows(const ExchangeRows rows) {
  const Index at = Index(blockIdx.x) * kThreads + threadIdx.x;
  rows.is_double ? add<double>(rows, at) : add<float>(rows, at);
}

}  // namespace syncnorm
