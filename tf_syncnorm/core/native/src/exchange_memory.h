// The memory that holds a table: an anonymous file (`memfd_create`), which the first replica makes
// and the other processes open through /proc/<process>/fd/<descriptor>.
//
// Linux allows that only to the same user. The file is in no folder, so it vanishes with the last
// process that holds it, however that process ends. On another machine or in another container, the
// same two numbers lead to some other file or to none. So the name that /proc shows for the file
// holds a random token, which proves that it is this job's.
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

// What a peer needs to open the file. It travels in a message's header, which may be float32, and
// that holds whole numbers exactly only up to 2^24. So the token has two parts of 24 bits.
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
    // Pages are otherwise allocated at their first use, where a lack of memory ends the process
    // with SIGBUS. `fallocate` reserves them now, while a failure can still fall back to the
    // all-reduce.
    const bool ready = !fchmod(file, 0600) && !fallocate(file, 0, 0, Table::bytes_for(size));
    std::lock_guard lock(mutex());
    return map(ready, file, address, size);
  }

  static Memory* open(const Address& address, int size) {
    std::lock_guard lock(mutex());
    if (Memory* known = opened()[file_name(address)]) return known;
    const std::string path =
        "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
    // If the peer is in another container, this path may lead to an unrelated process's device or
    // pipe, which merely to open could disturb. So the name is checked first.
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

  // A process that is killed cannot tell its peers, and its id may be given to another. So each
  // replica holds a lock on the byte of the file that has its rank, as a sign of life. Linux frees
  // the lock when the process dies, and a forked child, such as a data loader, does not inherit it.
  bool take_seat(int rank) const {
    table->seat(rank).process = getpid();
    struct flock byte = lock_on(rank);
    return !fcntl(file_, F_SETLK, &byte);
  }

  bool is_alive(int rank) const {
    if (table->seat(rank).left) return false;
    // F_GETLK reports only the locks of other processes, so a replica of this one would look dead.
    if (table->seat(rank).process == getpid()) return true;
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

  // When a process closes any descriptor of a file, POSIX frees all of its locks on that file, and
  // its replicas would look dead. So the replicas of one process share one descriptor and one
  // mapping, and keep them for good.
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
