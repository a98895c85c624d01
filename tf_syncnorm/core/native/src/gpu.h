// What the CUDA kernels (gpu.cu) and the host code that launches them (gpu.cc) agree on.
//
// A *pack* is what a thread loads with one instruction: 16 bytes, or else one element. See a
// segment of a map as a table of packs. What its rows and columns are depends on the `Packing`:
//
//                 a pack is                      a column is     a row is
//   kVectorNHWC   4 or 8 channels at one pixel   those channels  a pixel
//   kVectorNCHW   4 or 8 pixels of one channel   a channel       those pixels
//   kScalar       one element                    a channel       a pixel
//
// The rows go on from one sample to the next. With channels first, a column is therefore not
// contiguous: it takes the plane of its channel from each sample in turn.
//
//   memory      | sample 0: channel 0 | channel 1 | sample 1: channel 0 | channel 1 |
//   column 0    | rows 0 to 48        |           | rows 49 to 97       |           |
//
// The table is cut into *tiles* of `width` columns and *chunks* of `rows` rows, and a block takes
// one tile by one chunk. Its threads stand in a grid of `width` columns and `height` = kThreads /
// `width` rows. Each thread keeps to its column, and walks down it in steps of `height`:
//
//              tile 0    tile 1               one block, if it had 6 threads and `width` were 3
//            +---------+---------+                    column 0   column 1   column 2
//   chunk 0  | block 0 | block 1 |            row 0   thread 0   thread 1   thread 2
//            +---------+---------+            row 1   thread 3   thread 4   thread 5
//   chunk 1  | block 2 | block 3 |            row 2   thread 0   thread 1   thread 2
//            +---------+---------+            row 3   thread 3   thread 4   thread 5
//
// A thread thus meets the same channels all the way, and keeps their sums or coefficients in
// registers. In a step that sums, the threads of each column then add their sums in shared memory,
// and write one partial sum for each channel of the chunk. A second, *finishing* kernel adds those
// over the chunks, because the blocks of one launch cannot wait for each other.
#pragma once

#include "norm.h"

namespace syncnorm {

// The threads of a block: in a kernel that reads maps, and in a finishing kernel.
constexpr int kThreads = 256, kFinishingThreads = 64;
// The blocks that a multiprocessor must be able to hold at once. It has 65,536 registers, so this
// limits a thread to 65,536 / (2 * 256) = 128.
constexpr int kResidentBlocks = 2;
constexpr int kPackBytes = 16;  // A load of 128 bits, like that of a float4.

// How a map is loaded, as in the table at the top. kScalar serves the shapes and addresses that do
// not divide into whole packs.
enum Packing { kScalar, kVectorNHWC, kVectorNCHW };

// A warp's loads are coalesced only if neighbouring threads read neighbouring memory. With channels
// last, a row is contiguous, so threads are numbered along the rows, as in the diagram. With
// channels first, a column is contiguous for a *run*, one plane. If a run has at least
// this many packs (8 packs of 16 bytes are a cache line), threads are numbered down the columns
// instead.
constexpr int kLongRun = 8;

// The argument of the two kernels of gpu_exchange.cc: one GPU's buffers for one message. `table`
// has a row for each of the `size` GPUs, and a row is
//
//    | the turn: 8 bytes | `count` values | padding to a multiple of 8 bytes |
//
// The *turn* is the message's serial number. Buffers are used again, so a row that is read before
// its copy has arrived holds plausible values of an older message. The events of the exchange
// should rule that out. If they ever fail to, the turn shows it, and the step fails and does not
// train on.
struct ExchangeRows {
  int size;
  bool is_double;  // Whether the values are float64, and not float32.
  Index count, turn;
  const void* message;
  char* table;
  void* total;
  // The kernel clears this if a row has another turn, and never sets it. So one reading at the end
  // of a step covers all of its messages.
  bool* fresh;

  Index row_bytes() const { return sizeof turn + (is_double ? count : divide_up(count, 2)) * 8; }
};

}  // namespace syncnorm
