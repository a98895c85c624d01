// The arguments of the kernels, and the mathematics that CPUs and GPUs share. Start reading here.
//
// A training call has four steps (core/passes.py). Between replicas, one all-reduce follows each of
// the two steps that sum:
//
//   kStatistics     sums x in each channel, and writes the forward message
//   kApply          reads the total of those messages, and writes y and the moving statistics
//   kBackwardSums   sums dy and dy * (x - mean), and writes the backward message, dgamma and dbeta
//   kBackwardApply  reads the total of those, and writes dx
//
// ops.cc turns an op's tensors into one `Norm` and some `Map`s, and hands them to cpu.cc or gpu.cc.
// The work on whole feature maps is in cpu.cc and gpu.cu, and the work for each channel in
// channels.h.
//
// This file is compiled twice: by the C++ compiler for the host, and by NVRTC as part of gpu.cu,
// where each of its functions is a device function. NVRTC has no standard library, so the file
// includes nothing.
#pragma once

namespace syncnorm {

typedef long long Index;

enum Step { kStatistics, kApply, kBackwardSums, kBackwardApply };
enum Type { kFloat32, kFloat16, kBfloat16 };
enum Activation { kLinear, kRectifier, kSwish };

// Where the fields of a message's header start, and its length, in values. core/headers.py has the
// table of the fields, and must agree with these.
constexpr int kCallField = 11, kChecksumField = 12, kOfferField = 17, kHeaderSize = 23;

// One feature map, with the tensors of the same shape that go with it. Whatever its rank, the
// kernels see it as (segments, outer, channels, inner). A *segment* is a part of the batch that has
// statistics of its own:
//
//                               segments   outer       channels   inner
//   batch norm, channels last   1          N * H * W   C          1
//   batch norm, channels first  1          N           C          H * W
//   group norm, channels last   N          H * W       C          1
//   group norm, channels first  N          1           C          H * W
struct Map {
  Index outer, inner;
  const void *x, *shortcut, *dy;
  // True for the elements that count in the statistics. Unless `mask_has_channels`, one flag serves
  // all channels, and the shape is (segments, outer, inner).
  const bool* mask;
  bool mask_has_channels;
  void *out, *dshortcut;  // `out` is y or dx.
  // How the map is divided among tasks or blocks, which `choose_tiling` decides: into `tiles` of
  // `width` columns, by `chunks` of `rows` rows. cpu.cc and gpu.h have diagrams. The chunks of all
  // maps of a call are numbered together, and this map's start at `first_chunk`.
  Index tiles, chunks, first_chunk, rows;
  int width;
};

// What the maps of one call share. A call has several maps when a layer is given a list, such as
// the levels of a feature pyramid. A pointer is null where its tensor is absent.
struct Norm {
  Type type;
  Index segments, channels;
  Index group_size;  // How many neighbouring channels share statistics: 1 except in group norm.
  float epsilon;
  Activation activation;
  float leak, cap;  // A rectifier's slope below zero, and its largest value.
  const float *gamma, *beta, *dmoments;
  float *moments, *dgamma, *dbeta;  // The moments are (4, segments, channels).

  // `shared`: the statistics go to other replicas, so the forward message holds sums that an
  // all-reduce can add. Otherwise it is simply the moments, which the next step reads back.
  //
  // `sealed`: the message goes to replicas that could not compare their calls in Python, those of
  // other processes. So it starts with a header.
  bool shared, sealed;
  // With `replicas_per_group`, a message has a row for each group of replicas, and this replica
  // fills only `own_row`. Where several layers share one message, this layer's part follows those
  // of `start` other channels. channels.h shows the layout.
  Index table_rows, own_row, start;
  int header[kChecksumField];  // The fields that Python knows when it traces the call.
  void* message;               // The output of a step that sums.
  // The inputs of a step that applies: the all-reduce's result, and this replica's own message,
  // whose header says what the total's must be.
  const void *total, *sent;
  // The total of the forward messages, from which a backward header takes its call and checksum.
  const double* forward_total;
  Index forward_size;
  bool* matched;  // An output: whether the total's header was the expected one.

  // The moving mean and variance: moved = moving * (1 - rate) + this batch's * rate.
  const float *rate, *moving[2];
  float* moved[2];

  // Scratch memory of the shape (segments, channels, chunks), which holds ShiftedSums or
  // GradientSums in float64. Each chunk writes its own entries, so no sum needs an atomic addition,
  // whose order would change from run to run.
  void* partials;
  Index chunks;
};

#ifdef __CUDA_ARCH__
inline float from_bits(unsigned bits) { return __uint_as_float(bits); }
inline unsigned to_bits(float value) { return __float_as_uint(value); }
inline float square_root(float value) { return sqrtf(value); }
inline float rough_quotient(float a, float b) { return __fdividef(a, b); }
inline float exponential(float value) { return __expf(value); }
#else
inline float from_bits(unsigned bits) {
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}
inline unsigned to_bits(float value) {
  unsigned bits;
  __builtin_memcpy(&bits, &value, 4);
  return bits;
}
inline float square_root(float value) { return __builtin_sqrtf(value); }
inline float rough_quotient(float a, float b) { return a / b; }
// A call of expf would keep the loop around it from being vectorised, so this is plain arithmetic:
// e^value = 2^k e^r, where k = round(value / ln 2), and so |r| < 0.35. A Taylor series of degree 6
// gives e^r, and k is written straight into the exponent of a float.
//
// 1.44269504 is 1 / ln 2. ln 2 is subtracted in two parts, 0.693359375 - 0.000212194440, because
// the first has so few bits that its product with k is exact. Within ±87, 2^k is a normal float32.
inline float exponential(float value) {
  const bool overflows = value > 87;
  value = value > -87 ? (overflows ? 87 : value) : -87;
  const int k = int(value * 1.44269504f + 128.5f) - 128;
  const float r = (value - k * 0.693359375f) + k * 2.12194440e-4f;
  const float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  const float power = from_bits(overflows ? 0x7f800000 : unsigned(k + 127) << 23);
  return (1 + r * (1 + r * (0.5f + r * tail))) * power;
}
#endif

template <class T>
T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T magnitude(T value) {
  return value < 0 ? -value : value;
}
inline Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
inline bool is_finite(float value) { return (to_bits(value) & 0x7f800000) != 0x7f800000; }
inline float not_a_number() { return from_bits(0x7fc00000); }

struct Float16 {
  unsigned short bits;
#ifdef __CUDA_ARCH__
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  void operator=(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
#else
  // C++17 has no float16, so these work on the bits. The exponent's bias is 15 in float16 and 127
  // in float32, 112 apart, and float32 has 13 more bits of mantissa. Below 0x400 a float16 is
  // subnormal, and from 0x7c00 on it is infinite or NaN. 0x38800000 is the float32 2^-14, the least
  // normal float16. Narrowing rounds to the nearest, and a tie to even.
  //
  // The shorter conversions pass through subnormal float32 values. Those would be lost here,
  // because TensorFlow's threads flush them to zero (`ScopedFlushDenormal` in
  // xla/tsl/platform/threadpool.cc).
  operator float() const {
    const int size = bits & 0x7fff;
    const unsigned wide = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return from_bits((size < 0x400 ? to_bits(size * 0x1p-24f) : wide) | unsigned(bits >> 15) << 31);
  }
  void operator=(float value) {
    const unsigned size = to_bits(value) & 0x7fffffff;
    const unsigned tiny = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
    const unsigned usual = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const unsigned narrow = size < 0x38800000 ? tiny : least(usual, 0x7c00u);
    bits = (size > 0x7f800000 ? 0x7e00 : narrow) | (to_bits(value) >> 16 & 0x8000);
  }
#endif
};

// The upper half of a float32. Narrowing rounds to the nearest, and a tie to even.
struct Bfloat16 {
  unsigned short bits;
  operator float() const { return from_bits(unsigned(bits) << 16); }
  void operator=(float value) {
    const unsigned wide = to_bits(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

// The variance in one pass, by the shifted-data algorithm: the count of some values x, and the sums
// of (x - pivot) and of (x - pivot)^2.
//
// The plain formula E[x^2] - E[x]^2 subtracts two nearly equal numbers when the mean is far from
// zero, and float32 then keeps no digit of the variance. Sums about a pivot near the mean stay
// small, and lose nothing. Welford's algorithm does the same by moving the pivot at every value,
// which costs a division each. Here the first value is the pivot, and `recentre` moves it to the
// mean now and then.
template <class Real>
struct ShiftedSums {
  Real count, pivot, sum, sum_squares;

  void include(Real value) {
    const Real distance = value - pivot;
    count += 1, sum += distance, sum_squares += distance * distance;
  }
  // For a value that may be masked, or may be the first. It has no branch, so it can be vectorised.
  void include_if(bool unmasked, Real value) {
    pivot = unmasked && count == 0 ? value : pivot;
    const Real distance = unmasked ? value - pivot : 0;
    count += unmasked ? Real(1) : Real(0), sum += distance, sum_squares += distance * distance;
  }
  // Gives the sums that the same values have about the pivot `next`.
  void move_to(Real next) {
    const Real step = count == 0 ? 0 : next - pivot, rest = sum - count * step;
    sum_squares -= step * (sum + rest), sum = rest, pivot = next;
  }
  void recentre() { move_to(pivot + rough_quotient(sum, count < 1 ? 1 : count)); }
  // Merges the sums of other values. In float64 there are digits to spare, so the pivot may stay.
  void add(ShiftedSums other) {
    pivot = count == 0 ? other.pivot : pivot;
    other.move_to(pivot);
    count += other.count, sum += other.sum, sum_squares += other.sum_squares;
    if constexpr (sizeof(Real) == sizeof(float)) recentre();
  }
  ShiftedSums<double> widened() const { return {count, pivot, sum, sum_squares}; }
};

// The two sums over a channel that the backward pass needs: of dy, and of dy * (x - mean).
template <class Real>
struct GradientSums {
  Real sum_dy, sum_dy_centred;

  void add(GradientSums other) { sum_dy += other.sum_dy, sum_dy_centred += other.sum_dy_centred; }
  GradientSums<double> widened() const { return {sum_dy, sum_dy_centred}; }
};

// The statistics of a channel. The true mean is `mean + residual`: far from zero, one float32 would
// misplace it by a visible share of the standard deviation. The variance is the biased one.
struct Moments {
  float count, mean, residual, variance;
};

// All that a step needs to know of one channel to work on its elements. With centred = x - mean:
//
//   z  = centred * scale + shift + shortcut         y = activation(z)
//   dx = dz * scale + (centred * slope + offset)    dz = dy * activation'(z)
//
// The term in brackets is the gradient that reaches x through the mean and the variance. A masked
// element has no part in those, and so lacks that term.
struct Coefficients {
  float mean, scale, shift, slope, offset;
};

inline float activate(const Norm& norm, Activation kind, float z) {
  if (kind == kSwish) return rough_quotient(z, 1 + exponential(-z));
  // Without a leak the result must be 0 even where z is minus infinity, whose product with 0 is
  // NaN.
  return z < 0 ? (norm.leak == 0 ? 0 : z * norm.leak) : z > norm.cap ? norm.cap : z;
}

// dz, given dy and the activation's input z. Masked padding may hold NaN. Its dy is then 0, but 0 *
// NaN is NaN, which would spread to the whole channel through the sums. So such a z counts as 0.
inline float activation_gradient(const Norm& norm, Activation kind, float dy, float z,
                                 bool unmasked) {
  z = unmasked || is_finite(z) ? z : 0;
  const bool below_cap = z < norm.cap || !is_finite(norm.cap);
  if (kind != kSwish) return dy * (z > 0 ? (below_cap ? 1 : 0) : norm.leak);
  const float sigmoid = rough_quotient(1, 1 + exponential(-z));
  return dy * sigmoid * (1 + z * (1 - sigmoid));
}

// x - mean for the backward sums, or 0 for masked padding that is not finite, for the same reason.
inline float centred(float x, float mean, bool unmasked) {
  return unmasked || is_finite(x) ? x - mean : 0;
}

}  // namespace syncnorm
