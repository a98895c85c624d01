// NCCL's all-reduce, within one process. As in NCCL, a call only queues work, and the ranks' calls
// pair up by their order. TensorFlow links NCCL statically up to 2.18, so this serves later ones.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "machine.h"

using namespace simulator;

namespace {

constexpr int kFloat32 = 7, kFloat64 = 8, kSum = 0, kInvalidArgument = 4;  // From nccl.h.

struct Id {
  char bytes[128];
};

struct Reduction {
  size_t count;
  int type, called = 0, added = 0;
  std::vector<double> sum;
};

struct Clique {
  int size;
  std::map<long, std::shared_ptr<Reduction>> open;  // By the number of the call.
};

struct Communicator {
  Clique* clique;
  long calls = 0;
};

std::mutex mutex;

template <class Real>
void queue(const std::shared_ptr<Reduction>& all, int size, const void* from, void* to,
           CUstream stream) {
  const auto add = [=] {
    const Real* own = static_cast<const Real*>(readable(from));
    for (size_t i = 0; i < all->count; ++i) all->sum[i] += own[i];
    ++all->added;
  };
  const auto read = [=] {
    std::copy(all->sum.begin(), all->sum.end(), static_cast<Real*>(readable(to)));
  };
  enqueue(stream, {add, nullptr});
  enqueue(stream, {read, [=] { return all->added == size; }});
}

}  // namespace

EXPORT int ncclGetVersion(int* version) {
  *version = 23007;
  return 0;
}

EXPORT int ncclGetUniqueId(Id* id) {
  const Clique* clique = new Clique;
  *id = {};
  memcpy(id, &clique, sizeof clique);
  return 0;
}

EXPORT int ncclCommInitRank(Communicator** made, int size, Id id, int) {
  *made = new Communicator;
  memcpy(&(*made)->clique, &id, sizeof(Clique*));
  (*made)->clique->size = size;
  return 0;
}

EXPORT int ncclCommInitAll(Communicator** made, int size, const int*) {
  Clique* clique = new Clique{size, {}};
  for (int rank = 0; rank < size; ++rank) made[rank] = new Communicator{clique};
  return 0;
}

EXPORT int ncclAllReduce(const void* from, void* to, size_t length, int type, int operation,
                         Communicator* own, CUstream stream) {
  count("ncclAllReduce");
  const std::lock_guard<std::mutex> lock(mutex);
  Clique& clique = *own->clique;
  const long number = own->calls++;
  std::shared_ptr<Reduction>& all = clique.open[number];
  if (!all) all.reset(new Reduction{length, type, 0, 0, std::vector<double>(length)});
  if (all->count != length || all->type != type) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "the ranks' all-reduces differ"), kInvalidArgument;
  }
  if ((type != kFloat32 && type != kFloat64) || operation != kSum) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "only sums of floats are simulated"), kInvalidArgument;
  }
  (type == kFloat32 ? queue<float> : queue<double>)(all, clique.size, from, to, stream);
  if (++all->called == clique.size) clique.open.erase(number);
  return 0;
}
