// The memory that holds a table: an anonymous file, which the other processes open through
// /proc/<process>/fd/<descriptor>.
//
// Linux allows that only to the same user. The file has no name in any folder, so it vanishes with
// the last process that holds it, however that process ends. Its label holds a random token, which
// proves that the file is this job's: on another machine or in another container, the same two
// numbers lead to some other file or to none.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <random>
#include <string>

#include "exchange_table.h"

namespace syncnorm::exchange {

// Each number is below 2^24, so that it can travel as a float32.
struct Address {
  int process, descriptor, token[2];
};

class Memory {
 public:
  Address address;
  Table* table;

  // Both return null on failure, and set `errno`.
  static Memory* create(int size) {
    std::random_device random;
    Address address = {getpid(), -1, {int(random() >> 8), int(random() >> 8)}};
    address.descriptor = syscall(SYS_memfd_create, file_name(address).c_str(), 1 /* MFD_CLOEXEC */);
    const int file = address.descriptor;
    if (file < 0) return nullptr;
    // To reserve the pages now turns a lack of memory into an error, and not a later SIGBUS.
    const bool ready = !fchmod(file, 0600) && !fallocate(file, 0, 0, Table::bytes_for(size));
    std::lock_guard lock(mutex());
    return map(ready, file, address, size);
  }

  static Memory* open(const Address& address, int size) {
    std::lock_guard lock(mutex());
    if (Memory* known = opened()[file_name(address)]) return known;
    const std::string path =
        "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
    // The label is checked first, because merely to open a stranger's device or pipe may disturb
    // it.
    char target[128] = {};
    if (readlink(path.c_str(), target, sizeof(target) - 1) < 0) return nullptr;
    if (target != "/memfd:" + file_name(address) + " (deleted)") return errno = ENOENT, nullptr;
    const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    struct stat found;
    errno = EINVAL;
    const bool fits = !fstat(file, &found) && size_t(found.st_size) == Table::bytes_for(size);
    return map(fits, file, address, size);
  }

  // A replica locks the byte of its rank. Linux frees such a lock when its process dies, and a
  // forked child, such as a data loader, does not inherit it.
  bool take_seat(int rank) const {
    table->seat(rank).process = getpid();
    struct flock byte = lock_on(rank);
    return !fcntl(file_, F_SETLK, &byte);
  }

  bool is_alive(int rank) const {
    if (table->seat(rank).left) return false;
    if (table->seat(rank).process == getpid())
      return true;  // A process sees none of its own locks.
    struct flock byte = lock_on(rank);
    return fcntl(file_, F_GETLK, &byte) || byte.l_type != F_UNLCK;
  }

 private:
  static std::string file_name(const Address& address) {
    return "tf_syncnorm-" + std::to_string(address.token[0]) + "-" +
           std::to_string(address.token[1]);
  }

  static struct flock lock_on(int rank) {
    struct flock byte = {};
    byte.l_type = F_WRLCK, byte.l_start = rank, byte.l_len = 1;
    return byte;
  }

  static Memory* map(bool ready, int file, const Address& address, int size) {
    void* start =
        ready ? mmap(nullptr, Table::bytes_for(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
              : MAP_FAILED;
    if (start == MAP_FAILED) {
      const int cause = errno;
      close(file);
      return errno = cause, nullptr;
    }
    Memory* made = opened()[file_name(address)] = new Memory;
    made->address = address, made->table = static_cast<Table*>(start), made->file_ = file;
    return made;
  }

  // The replicas of one process share a mapping, and keep it for good: to close any descriptor of
  // the file would free the locks of them all.
  static std::map<std::string, Memory*>& opened() {
    static auto* all = new std::map<std::string, Memory*>;
    return *all;
  }
  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }

  int file_;
};

}  // namespace syncnorm::exchange
