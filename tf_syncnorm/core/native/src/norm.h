// What the kernels are told, and the mathematics that CPUs and GPUs share. NVRTC compiles this file
// too, so it includes nothing.
#pragma once

namespace syncnorm {

typedef long long Index;

enum Step { kStatistics, kApply, kBackwardSums, kBackwardApply };
enum Type { kFloat32, kFloat16, kBfloat16 };
enum Activation { kLinear, kRectifier, kSwish };

// The places in a header, as in headers.py.
constexpr int kCallField = 11, kChecksumField = 12, kOfferField = 17, kHeaderSize = 23;

// A tensor of the shape (segments, outer, channels, inner), and those that go with it.
struct Map {
  Index outer, inner;
  const void *x, *shortcut, *dy;
  const bool* mask;
  bool mask_has_channels;
  void *out, *dshortcut;  // `out` is y or dx.
  // The device cuts the map into tiles of `width` columns and chunks of `rows` rows.
  Index tiles, chunks, first_chunk, rows;
  int width;
};

// What the maps of one call share. A pointer is null where its tensor is absent.
struct Norm {
  Type type;
  Index segments, channels;
  Index group_size;  // The channels that share their statistics.
  float epsilon;
  Activation activation;
  float leak, cap;  // A rectifier's slope below zero, and its largest value.
  const float *gamma, *beta, *dmoments;
  float *moments, *dgamma, *dbeta;  // The moments are (4, segments, channels).

  // A message between replicas is a table with a row for each of their groups. This call's table
  // follows those of `start` other channels.
  bool shared, sealed;
  Index table_rows, own_row, start;
  int header[kChecksumField];
  void* message;
  const void *total, *sent;
  const double* forward_total;
  Index forward_size;
  bool* matched;

  const float *rate, *moving[2];
  float* moved[2];

  void* partials;  // (segments, channels, chunks) of ShiftedSums or of GradientSums.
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
// Unlike a call of expf, this can be vectorised. It is 2^k e^r, with |r| < 0.35.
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
  // Neither conversion makes a subnormal float32, which TensorFlow's threads would flush to zero.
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

struct Bfloat16 {
  unsigned short bits;
  operator float() const { return from_bits(unsigned(bits) << 16); }
  void operator=(float value) {
    const unsigned wide = to_bits(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

// The count of some values, and the sums of their distances from a pivot and of the squares of
// those. The sums lose no digits as long as the pivot lies near the mean.
template <class Real>
struct ShiftedSums {
  Real count, pivot, sum, sum_squares;

  void include(Real value) {
    const Real distance = value - pivot;
    count += 1, sum += distance, sum_squares += distance * distance;
  }
  void include_if(bool unmasked, Real value) {
    pivot = unmasked && count == 0 ? value : pivot;
    const Real distance = unmasked ? value - pivot : 0;
    count += unmasked ? Real(1) : Real(0), sum += distance, sum_squares += distance * distance;
  }
  void move_to(Real next) {
    const Real step = count == 0 ? 0 : next - pivot, rest = sum - count * step;
    sum_squares -= step * (sum + rest), sum = rest, pivot = next;
  }
  void recentre() { move_to(pivot + rough_quotient(sum, count < 1 ? 1 : count)); }
  void add(ShiftedSums other) {
    pivot = count == 0 ? other.pivot : pivot;
    other.move_to(pivot);
    count += other.count, sum += other.sum, sum_squares += other.sum_squares;
    if constexpr (sizeof(Real) == sizeof(float)) recentre();
  }
  ShiftedSums<double> widened() const { return {count, pivot, sum, sum_squares}; }
};

// The sums of dy and of dy * (x - mean).
template <class Real>
struct GradientSums {
  Real sum_dy, sum_dy_centred;

  void add(GradientSums other) { sum_dy += other.sum_dy, sum_dy_centred += other.sum_dy_centred; }
  GradientSums<double> widened() const { return {sum_dy, sum_dy_centred}; }
};

// The true mean is `mean + residual`.
struct Moments {
  float count, mean, residual, variance;
};

// For one channel, with centred = x - mean:
//   y = activation(centred * scale + shift + shortcut)
//   dx = dy * scale + centred * slope + offset
struct Coefficients {
  float mean, scale, shift, slope, offset;
};

inline float activate(const Norm& norm, Activation kind, float z) {
  if (kind == kSwish) return rough_quotient(z, 1 + exponential(-z));
  // Minus infinity times a leak of 0 would be NaN.
  return z < 0 ? (norm.leak == 0 ? 0 : z * norm.leak) : z > norm.cap ? norm.cap : z;
}

// dy, taken back through the activation of z. Masked padding may hold NaN, which must not spread.
inline float activation_gradient(const Norm& norm, Activation kind, float dy, float z,
                                 bool unmasked) {
  z = unmasked || is_finite(z) ? z : 0;
  const bool below_cap = z < norm.cap || !is_finite(norm.cap);
  if (kind != kSwish) return dy * (z > 0 ? (below_cap ? 1 : 0) : norm.leak);
  const float sigmoid = rough_quotient(1, 1 + exponential(-z));
  return dy * sigmoid * (1 + z * (1 - sigmoid));
}

inline float centred(float x, float mean, bool unmasked) {
  return unmasked || is_finite(x) ? x - mean : 0;
}

}  // namespace syncnorm
