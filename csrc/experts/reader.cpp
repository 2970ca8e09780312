#include "experts/reader.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "ops/strips.h"
#include "runtime/buffer.h"

namespace kt {
namespace {

// Direct I/O moves whole blocks, to memory that is aligned like them.
constexpr size_t kBlock = 4096;
// Enough in flight to fill an NVMe queue, also when a layer misses one small expert.
constexpr size_t kThreads = 16, kPieceBytes = 512 << 10;

bool operator==(const timespec& one, const timespec& other) {
  return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

// A new thread inherits its maker's CPUs, and that may be a pinned one.
void allow_every_cpu() {
  cpu_set_t set;
  std::memset(&set, 0xFF, sizeof set);
  sched_setaffinity(0, sizeof set, &set);
}

}  // namespace

WeightFile::WeightFile(int descriptor, std::string name)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), name_(std::move(name)) {
  if (fstat(descriptor_, &opened_)) fail(errno);
}

WeightFile::~WeightFile() { close(descriptor_); }

void WeightFile::fail(int error) const {
  throw ReadError("cannot read weights from " + name_ + ": " +
                  std::generic_category().message(error));
}

void WeightFile::check_unchanged() const {
  struct stat now{};
  if (fstat(descriptor_, &now)) fail(errno);
  // A write sets these before its bytes arrive. The second cannot be set back.
  if (now.st_size != opened_.st_size || !(now.st_mtim == opened_.st_mtim) ||
      !(now.st_ctim == opened_.st_ctim)) {
    throw ReadError(name_ + " has changed since the model was loaded");
  }
}

void WeightFile::will_read(uint64_t offset, size_t bytes) const {
  posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
}

const uint8_t* WeightFile::read(uint64_t offset, size_t bytes) const {
  const size_t skew = offset % kBlock, whole = (skew + bytes + kBlock - 1) / kBlock * kBlock;
  thread_local Buffer<uint8_t> buffer;
  // A huge page is aligned, and the disk fills it in one piece.
  uint8_t* start = buffer.reserve(std::max(whole, kHugePage));
  read_unchecked(offset - skew, skew + bytes, whole, start);
  check_unchanged();
  return start + skew;
}

void WeightFile::read_unchecked(uint64_t offset, size_t least, size_t most, uint8_t* to) const {
  for (size_t done = 0; done < least;) {
    const ssize_t count = pread(descriptor_, to + done, most - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (const int error = count ? errno : ENODATA; error != EINTR) {
      check_unchanged();
      fail(error);
    }
  }
}

Reader::~Reader() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Reader::start(Job& job, const Extent& source, const Matrix& shape, uint8_t* strips) {
  const int step = int(std::max<size_t>(1, kPieceBytes / shape.strip_bytes()));
  const std::lock_guard lock(mutex_);
  while (threads_.size() < kThreads) threads_.emplace_back([this] { serve(); });
  for (int first = 0; first < shape.strips(); first += step) {
    Matrix rows = shape;
    rows.rows = std::min(step * kStripRows, shape.rows - first * kStripRows);
    const size_t skipped = first * shape.strip_bytes();
    pieces_.push_back({&job, source.file.get(), source.offset + skipped, rows, strips + skipped});
    ++job.pieces_left;
    has_work_.notify_one();
  }
}

bool Reader::has_finished(const Job& job, std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  if (job.pieces_left && limit.count()) {
    has_ended_.wait_for(lock, limit, [&] { return job.pieces_left == 0; });
  }
  if (job.pieces_left) return false;
  if (!job.failure.empty()) throw ReadError(job.failure);
  return true;
}

void Reader::cancel(Job& job) {
  std::unique_lock lock(mutex_);
  job.pieces_left -= int(std::erase_if(pieces_, [&](const Piece& p) { return p.job == &job; }));
  has_ended_.wait(lock, [&] { return job.pieces_left == 0; });
}

void Reader::serve() {
  allow_every_cpu();
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return stopping_ || !pieces_.empty(); });
    if (stopping_) return;
    auto [job, file, offset, rows, strips] = pieces_.front();
    pieces_.pop_front();
    lock.unlock();
    std::string failure;
    try {
      const size_t whole = rows.strips() * rows.strip_bytes();
      rows.data = file->read(offset, rows.interleaved ? whole : rows.rows * rows.row_bytes());
      if (rows.interleaved) std::memcpy(strips, rows.data, whole);
      for (int strip = 0; !rows.interleaved && strip < rows.strips(); ++strip) {
        interleave_strip(rows, strip, strips + strip * rows.strip_bytes());
      }
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    if (!failure.empty()) job->failure = failure;
    if (--job->pieces_left == 0) has_ended_.notify_all();
  }
}

}  // namespace kt
