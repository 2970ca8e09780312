// Reads matrices from files into strips, many pieces at once. Its threads block in the kernel, and
// never take the GIL or call CUDA.
#pragma once

#include <sys/stat.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "formats/layout.h"

namespace kt {

// Its message names the file.
struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An open file, which must stay as it is now. It may have been opened for direct I/O.
class WeightFile {
 public:
  WeightFile(int descriptor, std::string name);
  WeightFile(const WeightFile&) = delete;
  ~WeightFile();

  // The bytes last until the thread's next call.
  const uint8_t* read(uint64_t offset, size_t bytes) const;
  // Reads from `least` to `most` bytes. They count only once check_unchanged has passed.
  void read_unchecked(uint64_t offset, size_t least, size_t most, uint8_t* to) const;
  // Starts bringing the bytes into the page cache.
  void will_read(uint64_t offset, size_t bytes) const;
  void check_unchanged() const;

 private:
  [[noreturn]] void fail(int error) const;

  const int descriptor_;
  const std::string name_;
  struct stat opened_{};
};

// Where a matrix starts in a file.
struct Extent {
  std::shared_ptr<WeightFile> file;
  uint64_t offset;
};

class Reader {
 public:
  // Some matrices that are wanted together. Its fields belong to the reader's mutex.
  struct Job {
    int pieces_left = 0;
    std::string failure;
  };

  ~Reader();

  // `shape.interleaved` says how the file holds it. The job and the file must outlive the read.
  void start(Job& job, const Extent& source, const Matrix& shape, uint8_t* strips);
  // Waits for at most `limit`. Throws if the job has ended and a piece of it failed.
  bool has_finished(const Job& job, std::chrono::milliseconds limit);
  // Drops the pieces that have not begun, and waits for the others.
  void cancel(Job& job);

 private:
  struct Piece {
    Job* job;
    const WeightFile* file;  // Not shared: its last owner may need the GIL.
    uint64_t offset;
    Matrix rows;
    uint8_t* strips;
  };

  void serve();

  std::mutex mutex_;
  std::condition_variable has_work_, has_ended_;
  std::deque<Piece> pieces_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

}  // namespace kt
