// What the CUDA kernels and the code that launches them agree on.
//
// A *pack* is what a thread loads at once. Seen as a table, a segment of a map has a column for
// each channel, or for each pack of channels, and a row for each pack of a column. A block takes
// the columns of one *tile* and the rows of one *chunk*:
//
//               tile 0    tile 1
//             +---------+---------+     The threads of a block stand in `width` columns of
//    chunk 0  | block 0 | block 1 |     kThreads / `width` threads. Each walks down its column,
//             +---------+---------+     in steps of that height.
//    chunk 1  | block 2 | block 3 |
//             +---------+---------+
#pragma once

#include "norm.h"

namespace syncnorm {

constexpr int kThreads = 256, kFinishingThreads = 64;
// The blocks that a multiprocessor must hold at once. That leaves a thread 128 registers.
constexpr int kResidentBlocks = 2;
constexpr int kPackBytes = 16;

// A pack is one element, or neighbours that lie across several channels (vectorised NHWC), or along
// one (vectorised NCHW).
enum Packing { kScalar, kVectorNHWC, kVectorNCHW };

// Neighbouring threads must read neighbouring memory. They follow a column if it has runs of this
// many packs, as with channels first, and otherwise a row.
constexpr int kLongRun = 8;

// One GPU's view of a message in the exchange of gpu_exchange.cc. Its table has a row for each GPU:
//
//    | the turn: 8 bytes | `count` values | padding to a multiple of 8 bytes |
struct ExchangeRows {
  int size;
  bool is_double;  // Whether the values are float64.
  Index count, turn;
  const void* message;
  char* table;
  void* total;
  bool* fresh;  // It is cleared if a row has another turn, and never set.

  Index row_bytes() const { return sizeof turn + (is_double ? count : divide_up(count, 2)) * 8; }
};

}  // namespace syncnorm
