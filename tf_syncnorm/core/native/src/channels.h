// The work that is done once for each channel: to write and read messages, to turn statistics into
// coefficients, and to move the moving statistics. Like norm.h, it is compiled for the host and, as
// part of gpu.cu, for the device.
//
// A message must be the same as core/messages.py and core/headers.py make with ordinary ops, since
// one replica may run those while another runs these. Between replicas, it is
//
//   | header, if `sealed` | the first layer's table | the next layer's, if they share a message |
//   ...
//
// A table has the shape (parts, table_rows, channels). Forward, its parts are the count, Σx and Σx²
// in float64. Backward, they are the gradients of the mean and of the variance, in float32. If the
// statistics are not `shared`, the forward parts are the four fields of `Moments`.
//
// Throughout, `at` is the index of a channel of a segment: segment * channels + channel.
#pragma once

#include "norm.h"

namespace syncnorm {

// Python gives the fields that it knows. A backward message takes its call and its checksum from
// the forward total, as `_forward_fields` in headers.py does: 16 evenly spaced values make the
// checksum, and 1024 is `BASE`.
template <class Real>
void write_header(const Norm& norm) {
  Real* header = static_cast<Real*>(norm.message);
  for (int i = 0; i < kHeaderSize; ++i) header[i] = i < kChecksumField ? norm.header[i] : 0;
  if (!norm.forward_total) return;
  const Index size = norm.forward_size - kHeaderSize, stride = divide_up(size, 16);
  double checksum = 0;
  for (int i = 0; i < 16; ++i) {
    if (i * stride < size) checksum += magnitude(norm.forward_total[kHeaderSize + i * stride]);
  }
  header[kCallField] = Index(norm.forward_total[kCallField]) % 1024;
  header[kChecksumField] = checksum < 1e30 ? checksum : 0;
}

// Whether the total's header is ours times the number of senders, as it is if all sent the same.
// This is `unseal` of headers.py, which explains the rule. Bit i of `differ` says that value i is
// off, and fingerprint n has the values 1 + 2n and 2 + 2n.
template <class Real>
bool headers_match(const Norm& norm, bool backward) {
  if (!norm.sealed) return true;
  const Real *total = static_cast<const Real*>(norm.total),
             *sent = static_cast<const Real*>(norm.sent), senders = total[0];
  unsigned differ = 0;
  for (int i = 1; i <= kCallField; ++i) differ |= unsigned(total[i] != senders * sent[i]) << i;
  const auto same = [differ](int fingerprint) { return !(differ >> (1 + 2 * fingerprint) & 3); };
  const bool layer = same(0) ? same(1) || same(2) : same(3) || same(4);
  const Real checksum = senders * sent[kChecksumField];
  const bool call =
      !(differ >> kCallField) && magnitude(total[kChecksumField] - checksum) <= 1e-3f * checksum;
  return senders >= 1 && layer && (call || !backward);
}

// Writes one channel of each part. The rows of the other groups of replicas get zeros, so that the
// all-reduce adds each group's values apart from the rest.
template <class Real, int Parts>
void write_message(const Norm& norm, Index at, const Real (&values)[Parts]) {
  Real* table = static_cast<Real*>(norm.message) + (norm.sealed ? kHeaderSize : 0);
  const Index size = norm.segments * norm.channels;
  for (int part = 0; part < Parts; ++part) {
    for (Index row = 0; row < norm.table_rows; ++row) {
      table[(part * norm.table_rows + row) * size + at] = row == norm.own_row ? values[part] : 0;
    }
  }
}

template <class Real, int Parts>
Real read_total(const Norm& norm, int part, Index row, Index at) {
  const Index first = (norm.sealed ? kHeaderSize : 0) + Parts * norm.table_rows * norm.start;
  const Index within = (part * norm.table_rows + row) * norm.segments * norm.channels + at;
  return static_cast<const Real*>(norm.total)[first + within];
}

// `sum` and `sum_squares` are taken about `pivot`. No elements give zeros, and not 0 / 0.
inline Moments to_moments(double count, double pivot, double sum, double sum_squares) {
  const double per_element = 1 / (count == 0 ? 1 : count), offset = sum * per_element;
  const double variance = sum_squares * per_element - offset * offset;
  const float mean = pivot + offset;
  return {float(count), mean, float((pivot - mean) + offset), float(variance < 0 ? 0 : variance)};
}

inline Moments read_moments(const Norm& norm, const float* stack, Index at) {
  const Index size = norm.segments * norm.channels;
  return {stack[at], stack[size + at], stack[2 * size + at], stack[3 * size + at]};
}

// The statistics of one group of replicas. If the headers differ, the total mixes the statistics of
// different layers, so it is turned into NaN, which cannot pass for a result.
inline Moments received_moments(const Norm& norm, Index row, Index at) {
  if (!norm.shared) return read_moments(norm, static_cast<const float*>(norm.total), at);
  const auto sum = [&](int part) { return read_total<double, 3>(norm, part, row, at); };
  return to_moments(headers_match<double>(norm, false) ? sum(0) : not_a_number(), 0, sum(1),
                    sum(2));
}

// 1 / sqrt(variance + epsilon). If the variance has overflowed, the formula gives 0, and every
// output would be beta with no sign of a fault. So that case gives NaN.
inline float inverse_deviation(const Norm& norm, float variance) {
  return is_finite(variance) ? 1 / square_root(variance + norm.epsilon) : not_a_number();
}

// The moving statistics must stay the same on all replicas, so they move towards the average of all
// groups, weighted by count. A batch that is empty or not finite leaves them alone, since one NaN
// would stay in them for ever.
inline void move_statistics(const Norm& norm, Index at) {
  double count = 0, sums[2] = {0, 0};
  for (Index row = 0; row < norm.table_rows; ++row) {
    const Moments group = received_moments(norm, row, at);
    count += group.count;
    sums[0] += group.count * (double(group.mean) + group.residual);
    sums[1] += group.count * double(group.variance);
  }
  const float rate = *norm.rate, old[2] = {norm.moving[0][at], norm.moving[1][at]};
  float moved[2];
  for (int i = 0; i < 2; ++i) moved[i] = old[i] * (1 - rate) + float(sums[i] / count) * rate;
  const bool usable = count > 0 && is_finite(moved[0]) && is_finite(moved[1]);
  for (int i = 0; i < 2; ++i) norm.moved[i][at] = usable ? moved[i] : old[i];
}

// The coefficients of one channel, for a step that reads whole maps.
//
// Every chunk computes them for itself, which spares a launch or a barrier. But the step's short
// outputs (the moments, the moving statistics, `matched`) must be written once: the moving
// statistics may be updated in place, so a second writer would move them twice. Only the first
// chunk therefore passes `writes_outputs`.
inline Coefficients coefficients(Step step, const Norm& norm, Index segment, Index channel,
                                 bool writes_outputs) {
  const Index at = segment * norm.channels + channel, size = norm.segments * norm.channels;
  const Moments own = step == kApply ? received_moments(norm, norm.own_row, at)
                                     : read_moments(norm, norm.moments, at);
  Coefficients found = {own.mean, inverse_deviation(norm, own.variance), 0, 0, 0};
  if (norm.gamma) found.scale *= norm.gamma[channel];
  found.shift = (norm.beta ? norm.beta[channel] : 0) - own.residual * found.scale;
  if (step == kApply && writes_outputs) {
    norm.moments[at] = own.count, norm.moments[size + at] = own.mean;
    norm.moments[2 * size + at] = own.residual, norm.moments[3 * size + at] = own.variance;
    if (norm.rate) move_statistics(norm, at);
    if (norm.sealed && at == 0) *norm.matched = headers_match<double>(norm, false);
  }
  if (step == kBackwardApply) {
    const bool matched = headers_match<float>(norm, true);
    const float count = !matched ? not_a_number() : own.count == 0 ? 1 : own.count;
    found.slope = 2 * (read_total<float, 2>(norm, 1, norm.own_row, at) / count);
    found.offset = read_total<float, 2>(norm, 0, norm.own_row, at) / count;
    found.offset -= own.residual * found.slope;
    if (writes_outputs && norm.sealed && at == 0) *norm.matched = matched;
  }
  return found;
}

// A step that sums ends with a *finishing* stage, which adds the partial sums of all chunks and
// writes the message. It adds in a fixed order, so every run gives the same bits.
//
// A `Reducer` stands for the threads that do this together: one thread on a CPU, and a block on a
// GPU. There are `size` of them, the caller is number `rank`, and `total` adds a value over all.

// The stage is divided into independent *units*. A unit is a set of channels with common
// statistics: one channel in batch norm, and one group of one sample in group norm. Backward, unit
// n also adds up dgamma and dbeta of channel n, so there are at least as many units as channels.
inline Index finishing_units(Step step, const Norm& norm) {
  const Index groups = norm.segments * norm.channels / norm.group_size;
  return step == kBackwardSums && groups < norm.channels ? norm.channels : groups;
}

template <class Reducer>
void finish_statistics(const Norm& norm, Index unit, Reducer threads) {
  const Index items = norm.group_size * norm.chunks;
  const auto* partials = static_cast<const ShiftedSums<double>*>(norm.partials) + unit * items;
  ShiftedSums<double> all = {};
  for (Index i = threads.rank; i < items; i += threads.size) all.add(partials[i]);
  all = threads.total(all);
  const Moments own = to_moments(all.count, all.pivot, all.sum, all.sum_squares);
  const float stack[] = {own.count, own.mean, own.residual, own.variance};
  // Replicas have different pivots, so a message holds sums about 0. The variance is then a
  // difference, which loses twice the digits of mean / deviation. float64 has 9 more than float32,
  // so that shows only above a ratio of about 30,000.
  all.move_to(0);
  const double sums[] = {all.count, all.sum, all.sum_squares};
  for (Index at = unit * norm.group_size + threads.rank; at < (unit + 1) * norm.group_size;
       at += threads.size) {
    norm.shared ? write_message(norm, at, sums) : write_message(norm, at, stack);
  }
  if (norm.sealed && unit == 0 && threads.rank == 0) write_header<double>(norm);
}

// The gradients of a channel's mean, variance, gamma and beta. docs/method.md derives them.
struct Gradients {
  double mean, variance, gamma, beta;

  void add(Gradients other) {
    mean += other.mean, variance += other.variance, gamma += other.gamma, beta += other.beta;
  }
};

// One chunk's share in those. The moments are an output of the forward pass, and so may have a
// gradient of their own, `dmoments`. Chunk 0 alone adds it, so that it counts once.
inline Gradients gradients(const Norm& norm, Index at, Index chunk) {
  const auto sums =
      static_cast<const GradientSums<double>*>(norm.partials)[at * norm.chunks + chunk];
  const Moments own = read_moments(norm, norm.moments, at);
  const double invstd = inverse_deviation(norm, own.variance);
  const double scale = norm.gamma ? invstd * norm.gamma[at % norm.channels] : invstd;
  const double dgamma = (sums.sum_dy_centred - own.residual * sums.sum_dy) * invstd;
  Gradients found = {-sums.sum_dy * scale, -0.5 * dgamma * scale * invstd, dgamma, sums.sum_dy};
  if (norm.dmoments && chunk == 0) {
    const Moments given = read_moments(norm, norm.dmoments, at);
    found.mean += given.mean, found.variance += given.variance;
  }
  return found;
}

// Unit n has two jobs. It adds over the channels of group n, for the message; and over the segments
// of channel n, for dgamma and dbeta. In batch norm the two sums are the same one.
template <class Reducer>
void finish_backward_sums(const Norm& norm, Index unit, Reducer threads) {
  const auto total = [&](Index first, Index count, Index stride) {
    Gradients all = {};
    for (Index i = threads.rank; i < count * norm.chunks; i += threads.size) {
      all.add(gradients(norm, first + i / norm.chunks * stride, i % norm.chunks));
    }
    return threads.total(all);
  };
  Gradients all = {};
  if (unit * norm.group_size < norm.segments * norm.channels) {
    all = total(unit * norm.group_size, norm.group_size, 1);
    const float values[] = {float(all.mean), float(all.variance)};
    for (Index at = unit * norm.group_size + threads.rank; at < (unit + 1) * norm.group_size;
         at += threads.size) {
      write_message(norm, at, values);
    }
  }
  if (unit >= norm.channels) return;
  if (norm.segments != 1 || norm.group_size != 1) all = total(unit, norm.segments, norm.channels);
  if (threads.rank != 0) return;
  if (norm.dgamma) norm.dgamma[unit] = all.gamma;
  if (norm.dbeta) norm.dbeta[unit] = all.beta;
  if (norm.sealed && unit == 0) write_header<float>(norm);
}

inline Index partial_bytes(Step step, const Norm& norm) {
  const Index each =
      step == kStatistics ? sizeof(ShiftedSums<double>) : sizeof(GradientSums<double>);
  return norm.segments * norm.channels * norm.chunks * each;
}

}  // namespace syncnorm
