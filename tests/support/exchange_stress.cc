// Stresses the protocol of the direct exchange alone, with a thread for each replica. They share
// one mapping, so ThreadSanitizer sees every access to the table. Usage: PROGRAM REPLICAS TURNS
// SEED
#include <cstdio>
#include <cstdlib>
#include <future>

#include "exchange_link.h"

using namespace syncnorm::exchange;

void require(bool holds, const char* what, long turn) {
  if (holds) return;
  std::fprintf(stderr, "Message %ld: %s\n", turn, what);
  std::_Exit(1);
}

// The two rounds that an all-reduce carries in a real job.
void agree(std::vector<Link*>& links) {
  for (int round = 0; round < 2; ++round) {
    double sum[kOfferSize] = {};
    for (Link* link : links) {
      require(link->route() == kUndecided, "the route was settled too early", 0);
      double offer[kOfferSize] = {};
      link->write_offer(offer);
      for (int i = 0; i < kOfferSize; ++i) sum[i] += offer[i];
    }
    for (Link* link : links) link->read_offers(sum, double(links.size()));
  }
  for (Link* link : links) require(link->route() == kDirect, "the links did not agree", 0);
}

// Rounding makes a sum of these depend on its order.
double value(int rank, long turn, size_t place) {
  return (turn % 1000 + 1.0) / (3 + rank) * (rank % 2 ? 1e9 : 1) + place;
}

// Stands in for `hvd.join()`, which returns once all replicas have called it.
class Barrier {
 public:
  explicit Barrier(int size) : size_(size) {}
  void wait() {
    const long goal = (arrivals_++ / size_ + 1) * size_;
    while (arrivals_ < goal) sched_yield();
  }

 private:
  const int size_;
  std::atomic<long> arrivals_ = 0;
};

std::atomic<long> slept, withdrawn;

Outcome send(Link& link, const std::vector<double>& values, std::vector<double>& total,
             bool cancel) {
  Message message;
  message.values = reinterpret_cast<const char*>(values.data());
  message.total = reinterpret_cast<char*>(total.data());
  message.bytes = values.size() * sizeof(double), message.is_double = true;
  if (const Outcome outcome = link.send(message); outcome != kWaiting) return outcome;
  ++slept;
  const auto result = std::make_shared<std::promise<Outcome>>();
  auto outcome = result->get_future();
  if (cancel) link.cancel(message);
  link.wait_in_background(message, [result](Outcome found) { result->set_value(found); });
  return outcome.get();
}

void replica(Link& link, Barrier& barrier, int rank, int size, long turns, int seed) {
  // All replicas draw the same from the first, and each its own from the second.
  std::mt19937 shared(seed), own(seed + 1 + rank);
  std::vector<double> values, total;
  std::vector<long> joins_at(size);
  constexpr long kEpoch = 5000;
  for (long turn = 0; turn < turns; ++turn) {
    if (turn % kEpoch == 0) {  // Each replica sits out the last few messages of an epoch.
      for (long& at : joins_at) at = turn + kEpoch - shared() % 8;
    }
    const bool several_rows = shared() % 2000 == 0;
    values.resize(several_rows ? kRowBytes / 8 - 1 + shared() % 3 * 4097 : 1 + shared() % 8);
    total.assign(values.size(), -1);
    if (turn < joins_at[rank]) {
      for (size_t i = 0; i < values.size(); ++i) values[i] = value(rank, turn, i);
      if (own() % 16 == 0) sched_yield();
      if (own() % 1000 == 0) usleep(own() % 2000);
      Outcome outcome;
      // A message that was taken back is sent again. To cancel between two rows would end the job.
      while ((outcome = send(link, values, total, !several_rows && own() % 2)) == kCancelled) {
        ++withdrawn;
      }
      require(outcome == kAdded, "it was not added", turn);
      for (size_t i = 0; i < values.size(); ++i) {
        double wanted = 0;
        for (int peer = 0; peer < size; ++peer) {
          if (turn < joins_at[peer]) wanted += value(peer, turn, i);
        }
        require(total[i] == wanted, "the total is wrong", turn);
      }
    }
    if (turn % kEpoch == kEpoch - 1) link.sit_out(), barrier.wait();
  }
}

int main(int, char** arguments) {
  const int size = std::atoi(arguments[1]), seed = std::atoi(arguments[3]);
  const long turns = std::atol(arguments[2]);
  std::vector<Link*> links;
  for (int rank = 0; rank < size; ++rank) links.push_back(new Link({rank, size, size, true, 0, 0}));
  agree(links);
  Barrier barrier(size);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back(replica, std::ref(*links[rank]), std::ref(barrier), rank, size, turns,
                         seed);
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("All totals are right. Slept: %ld. Withdrawn: %ld.\n", +slept, +withdrawn);
}
