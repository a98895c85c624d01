// The CUDA kernels: the four steps of norm.h, in the tiles and chunks that gpu.h draws, and the two
// kernels of the exchange between GPUs. No sum is atomic, so every run gives the same bits.
//
// What runs where: everything in this file runs on the GPU. The functions marked `__global__`, at
// the end, are the kernels, which gpu.cc and gpu_exchange.cc launch from the host. Every other
// function, here and in the included headers, is a `__device__` function although it is not marked
// as one: nvrtc.py compiles this file with `--device-as-default-execution-space`. The marks are
// left out so that the C++ compiler can build the same norm.h and channels.h for a CPU.
//
// To follow one step, start at the macro KERNEL, and then read `Column::statistics` and
// `Column::walk`.
#include "channels.h"
#include "gpu.h"

// EACH is a loop that is unrolled, so that the arrays that it indexes can live in registers. Only
// the tests compile this file without __CUDA_ARCH__, to run it on a CPU.
#ifdef __CUDA_ARCH__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif
#define EACH(i, size) UNROLLED for (int i = 0; i < (size); ++i)

namespace syncnorm {

// A tree reduction in shared memory, for all columns of a block at once. It adds the `values` of
// the `height` threads of each column, and leaves the sums with the thread in row 0. In each round,
// the second half of the remaining rows hands its values to the first half. Every thread of the
// block must call this, since it has barriers.
template <int Threads, class T, int Count>
void add_column(T (&values)[Count], int row, int column, int height, int width) {
  __shared__ T lower[Count][Threads / 2];
  for (int rows = height; rows > 1; rows = (rows + 1) / 2) {
    const int upper = (rows + 1) / 2;
    if (row >= upper && row < rows)
      EACH(i, Count) lower[i][(row - upper) * width + column] = values[i];
    __syncthreads();  // Or an upper thread could read its partner's slot before it is written.
    if (row < rows - upper) EACH(i, Count) values[i].add(lower[i][row * width + column]);
    __syncthreads();  // Or the next round could overwrite a slot that is still being read.
  }
}

// A pack as it was loaded, before it is split into its elements.
//
// A load takes hundreds of cycles, but a warp goes on until an instruction uses the result. To keep
// the memory busy, `walk` therefore issues the loads of several rows before it uses any. If a pack
// were declared as 16-bit elements, the compiler would split it right after each load, and the warp
// would stall there. It leaves 32-bit words alone. tools/gpu_check/sass.py counts the loads that
// are in flight in the machine code.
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

// The `Reducer` of channels.h for a block of a finishing kernel. Every thread gets the total.
struct BlockReducer {
  int rank = threadIdx.x, size = kFinishingThreads;

  template <class T>
  T total(T value) const {
    __shared__ T result;
    T values[] = {value};
    add_column<kFinishingThreads>(values, rank, 0, size, 1);
    if (rank == 0) result = values[0];
    __syncthreads();  // Or the other threads could read `result` before thread 0 has written it.
    return result;
  }
};

// One thread's work on a map of elements T: its walk down one column of its block's chunk.
template <class T, Packing packing>
class Column {
  // The elements in a pack, and the channels that they belong to. Element i is of channel i %
  // kChannels.
  static constexpr int kSize = packing == kScalar ? 1 : kPackBytes / sizeof(T);
  static constexpr int kChannels = packing == kVectorNHWC ? kSize : 1;

  struct alignas(kSize * sizeof(T)) Pack {
    T values[kSize];
  };
  // This thread's pack of each tensor in one row: as loaded, and then as float32.
  struct RawRow {
    Index at;
    Raw<sizeof(Pack)> x, shortcut, dy;
    Raw<kSize> mask;
  };
  struct Row {
    Index at;
    unsigned unmasked;  // Bit i is set if element i counts in the statistics.
    float x[kSize], shortcut[kSize], dy[kSize];
  };

 public:
  // Finds the thread's place. A step that applies reads the same map as the step before it, whose
  // last blocks are still in the L2 cache. So it takes the blocks in reverse, and starts with
  // those.
  Column(const Norm& norm, const Map& map, Step step) : norm_(norm), map_(map) {
    const bool backwards = step == kApply || step == kBackwardApply;
    const unsigned block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned tiles = map.tiles, chunks = map.chunks;
    chunk_ = block / tiles % chunks, segment_ = block / tiles / chunks;
    first_channel_ = Index(block % tiles) * map.width * kChannels;
    height_ = kThreads / map.width;
    if (packing != kVectorNHWC && map.inner / kSize >= kLongRun) {
      column_ = threadIdx.x / height_, thread_row_ = threadIdx.x % height_;
    } else {
      thread_row_ = threadIdx.x / map.width, column_ = threadIdx.x % map.width;
    }
    // Unless `width` divides kThreads, some threads are left over. They must still reach the
    // barriers, so they are put in a row below the grid, where they load and add nothing.
    if (column_ >= map.width) thread_row_ = height_, column_ = 0;
    channel_ = first_channel_ + column_ * kChannels;
  }

  void statistics() {
    ShiftedSums<float> sums[kChannels] = {};
    // `include_if` takes the first unmasked value as the pivot. With no mask, every channel has one
    // after the first row, and the cheaper `include` serves from then on.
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
  bool has_column() const { return thread_row_ < height_ && channel_ < norm_.channels; }

  // Calls `use` on each of this thread's rows. It loads `InFlight` rows before it uses any (see
  // `Raw`), and calls `after_rows` after each such set. The backward steps load more tensors for a
  // row, so their registers hold fewer rows.
  //
  // Indices count packs. A column is contiguous for `run` packs, and its next run starts `stride`
  // packs later. Row r thus lies at r / run * stride + r % run, plus the column's own start. A
  // 64-bit division is slow on a GPU, so the loop keeps `within` = r % run, and moves `at` by
  // additions.
  template <Step step, int InFlight, class Use, class After>
  void walk(Use use, After after_rows) const {
    if (!has_column()) return;
    const Index run = packing == kVectorNHWC ? 1 : map_.inner / kSize, rows = map_.outer * run;
    const Index stride = norm_.channels / kChannels * run;
    const Index first = segment_ * rows, end = first + least(rows, (chunk_ + 1) * map_.rows);
    Index row = first + chunk_ * map_.rows + thread_row_, within = row % run;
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

  // A mask without channels has one flag for a pixel, and a pack of kVectorNHWC lies in one pixel.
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

  // Gives this thread the coefficients of its channels. All threads of a column need the same ones,
  // which take float64 arithmetic. So each channel of the tile is computed by one thread, and
  // passed on through shared memory. gpu.cc keeps a tile to at most kThreads channels.
  void load_coefficients(Step step, Coefficients* own) const {
    __shared__ Coefficients tile[kThreads];
    const Index channel = first_channel_ + threadIdx.x;
    if (int(threadIdx.x) < map_.width * kChannels && channel < norm_.channels) {
      const bool writes_outputs = map_.first_chunk + chunk_ == 0;
      tile[threadIdx.x] = coefficients(step, norm_, segment_, channel, writes_outputs);
    }
    __syncthreads();  // Or a thread could read a channel that another has yet to compute.
    EACH(i, kChannels) own[i] = tile[channel_ - first_channel_ + i];
  }

  // z, the activation's input.
  void normalize(const Row& in, const Coefficients* own, float* z) const {
    EACH(i, kSize) {
      const Coefficients& c = own[i % kChannels];
      z[i] = (in.x[i] - c.mean) * c.scale + c.shift;
    }
    if (map_.shortcut) EACH(i, kSize) z[i] += in.shortcut[i];
  }

  // Writes the gradient of z to `dy`. It computes z again from x, so the tape need not keep it.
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

  // Adds the sums of each column's threads, and writes them as this chunk's partial sums in
  // float64.
  template <class Partial, class Sums>
  void write_partials(Sums (&sums)[kChannels]) const {
    add_column<kThreads>(sums, thread_row_, column_, height_, map_.width);
    if (thread_row_ != 0 || !has_column()) return;
    EACH(i, kChannels) {
      const Index at = segment_ * norm_.channels + channel_ + i;
      static_cast<Partial*>(norm_.partials)[at * norm_.chunks + map_.first_chunk + chunk_] =
          sums[i].widened();
    }
  }

  const Norm& norm_;
  const Map& map_;
  Index segment_, chunk_, first_channel_, channel_;
  int height_, thread_row_, column_;
};

// There is a kernel for each step, type and packing: 4 * 3 * 3 of them. gpu.cc finds one by its
// name, such as `apply_Float16_kVectorNHWC`, which `extern "C"` keeps from being mangled.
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

// The finishing kernels have a block for each unit of channels.h. They follow the kernels above on
// the same stream, so all partial sums are written before they start.
extern "C" __global__ void finishing_statistics(const Norm norm, const Map) {
  finish_statistics(norm, blockIdx.x, BlockReducer{});
}

extern "C" __global__ void finishing_backward_sums(const Norm norm, const Map) {
  finish_backward_sums(norm, blockIdx.x, BlockReducer{});
}

// The kernels of the exchange, which gpu_exchange.cc explains. They have a thread for each value of
// a message.

template <class Real>
Real& value_in(const ExchangeRows& rows, int rank, Index at) {
  return reinterpret_cast<Real*>(rows.table + rank * rows.row_bytes() + sizeof rows.turn)[at];
}

inline Index& turn_of(const ExchangeRows& rows, int rank) {
  return *reinterpret_cast<Index*>(rows.table + rank * rows.row_bytes());
}

// Puts the turn and the message side by side, so that one copy takes both to the host, and the turn
// vouches for the values. Row 0 of this GPU's table serves as the space for that, whatever the
// GPU's rank: the table is filled only later.
template <class Real>
void stamp(const ExchangeRows& rows, Index at) {
  if (at == 0) turn_of(rows, 0) = rows.turn;
  if (at < rows.count) value_in<Real>(rows, 0, at) = static_cast<const Real*>(rows.message)[at];
}

// A floating-point sum depends on its order, and replicas with different totals would drift apart
// in their moving statistics. So every GPU adds in the order of the ranks. A row of another turn
// makes the total NaN.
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
