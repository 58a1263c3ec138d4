// One device's limit and statistics, for restow's memory and PyTorch's own together.
//
// PyTorch's share is read again whenever it changes, which is seldom. In between it is constant, so
// the peak of the sum is restow's peak plus that share, and restow's requests need no work here.
#ifndef RESTOW_DEVICE_H
#define RESTOW_DEVICE_H

#include <c10/cuda/CUDACachingAllocator.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <string>

#include "restow.h"

namespace restow {

using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;

inline void check(restow_status status) { TORCH_CHECK(status == RESTOW_OK, restow_last_error()); }

inline restow_statistics read_statistics(c10::DeviceIndex index) {
  restow_statistics statistics{};
  check(restow_read_statistics(index, &statistics));
  return statistics;
}

struct Settings {
  uint64_t budget = RESTOW_NO_LIMIT;
  // The budget as a share of each device's memory. It counts only below 1.
  double share = 1;
  uint64_t overflow = 0;
  std::string journal;
  pid_t process = getpid();

  // As `Settings.journal_of` in _settings.py.
  [[nodiscard]] std::string journal_of(c10::DeviceIndex index) const {
    const std::string fork = getpid() == process ? "" : ".pid" + std::to_string(getpid());
    return journal + fork + (index == 0 ? "" : "." + std::to_string(index));
  }
};

class Device {
 public:
  Device(c10::DeviceIndex index, CUDAAllocator &native, const Settings &settings)
      : index_(index), native_(native), settings_(settings) {}

  // Applies the settings. That makes a context, so it waits until the device is first used.
  void open() {
    if (!is_open_.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(mutex_);
      open_locked();
    }
  }

  double fraction() {
    const std::scoped_lock lock(mutex_);
    return is_open_ ? fraction_.load() : native_.getMemoryFraction(index_);
  }

  void set_fraction(double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction, ", not in [0, 1]");
    const std::scoped_lock lock(mutex_);
    open_locked();
    fraction_ = fraction;
    limit_restow();
  }

  // The most that restow and PyTorch may hold together.
  uint64_t limit() const { return std::min(budget(), share_of_total(fraction_)); }

  // Names the limit that a refused request has met, given what is held and what the device has free.
  std::string describe_limit(uint64_t size, uint64_t held, uint64_t free) const {
    using c10::CachingAllocator::format_size;
    const std::string gpu = "GPU " + std::to_string(index_);
    if (limit() >= held + free) {
      return size > total_ ? gpu + " has " + format_size(total_) + " in all."
                           : gpu + " has only " + format_size(free) + " of its " +
                                 format_size(total_) + " free.";
    }
    return (limit() == budget() ? "restow's budget allows " : "The memory fraction allows ") +
           format_size(limit()) + " on " + gpu + ".";
  }

  // Names the second limit that a refused request has met, if overflow is on.
  std::string describe_overflow() const {
    if (settings_.overflow == RESTOW_NO_LIMIT) {
      return " The host has too little memory to spare for the overflow.";
    }
    const std::string cap = c10::CachingAllocator::format_size(settings_.overflow);
    return settings_.overflow == 0 ? "" : " The overflow allows " + cap + " more on the host.";
  }

  // Whether restow has taken memory from the driver since the last call.
  bool has_grown() {
    const uint64_t count = read_statistics(index_).driver_allocations;
    return driver_allocations_.exchange(count) != count;
  }

  // Leaves PyTorch's allocator what restow does not hold of the limit. If it `borrows` the memory for a
  // request from restow, restow keeps the limit.
  void limit_native(bool borrows) {
    const std::scoped_lock lock(mutex_);
    const uint64_t room = limit() - std::min(limit(), read_statistics(index_).reserved_bytes.now);
    const double allowed = static_cast<double>(room) + static_cast<double>(lent_);
    const double fraction = borrows ? 1 : std::min(1.0, allowed / static_cast<double>(total_));
    if (fraction != native_.getMemoryFraction(index_)) {
      native_.setMemoryFraction(fraction, index_);
    }
  }

  // With overflow on, pages out enough for PyTorch's allocator to get a segment for a request.
  void page_out_for_native(uint64_t size) {
    const std::scoped_lock lock(mutex_);
    const uint64_t theirs = static_cast<uint64_t>(native_reserved()) + size + kLargestRounding;
    if (settings_.overflow > 0 && limit() != RESTOW_NO_LIMIT && theirs < limit()) {
      check(restow_set_budget(index_, limit() - theirs));
    }
  }

  // Ends the effect of `page_out_for_native`.
  void restore_limit() {
    const std::scoped_lock lock(mutex_);
    gather();
    limit_restow();
  }

  // Follows every call that may have changed what PyTorch's allocator holds.
  void note_native() {
    const std::scoped_lock lock(mutex_);
    if (is_open_) {
      const int64_t before = native_reserved();
      gather();
      if (native_reserved() != before) {
        limit_restow();
      }
    }
  }

  // Notes that restow has lent a segment to a pool of PyTorch's, or with a negative size, has it back.
  void note_loan(int64_t size) {
    lent_ += size;
    ever_lent_ += std::max<int64_t>(size, 0);
  }

  // What PyTorch's allocator holds, and has not borrowed.
  uint64_t in_plain_pools() {
    const std::scoped_lock lock(mutex_);
    gather();
    return static_cast<uint64_t>(native_reserved());
  }

  void count_failure() { failures_++; }

  DeviceStats statistics() {
    const std::scoped_lock lock(mutex_);
    const restow_statistics own = gather();
    DeviceStats sum = native_stats_;
    for (size_t row = 0; row < kFigures.size(); row++) {
      const auto [their_field, our_field] = kFigures.at(row);
      const restow_counter counter = own.*our_field;
      const restow_counter start = baseline_.*our_field;
      const auto now = static_cast<int64_t>(counter.now);
      const auto added = static_cast<int64_t>(counter.total - start.total);
      // restow has one pool, which is reported as the large one.
      for (const size_t pool : {kAll, kLarge}) {
        c10::CachingAllocator::Stat &stat = (sum.*their_field).at(pool);
        stat.current += now;
        stat.allocated += added;
        stat.freed += added - now + static_cast<int64_t>(start.now);
        stat.peak = peaks_.at(row).at(pool);
      }
    }
    sum.num_ooms = failures_;
    sum.num_alloc_retries += static_cast<int64_t>(own.retries - baseline_.retries);
    sum.num_device_alloc +=
        static_cast<int64_t>(own.driver_allocations - baseline_.driver_allocations);
    return sum;
  }

  void reset_peaks() {
    const std::scoped_lock lock(mutex_);
    native_.resetPeakStats(index_);
    gather();
    peaks_ = {};
  }

  void reset_totals() {
    const std::scoped_lock lock(mutex_);
    native_.resetAccumulatedStats(index_);
    ever_lent_ = 0;
    lent_at_reset_ = lent_;
    baseline_ = gather();
    failures_ = 0;
  }

 private:
  using Figure =
      std::pair<c10::CachingAllocator::StatArray DeviceStats::*, restow_counter restow_statistics::*>;
  static constexpr std::array<Figure, 6> kFigures{{
      {&DeviceStats::allocation, &restow_statistics::allocations},
      {&DeviceStats::active, &restow_statistics::allocations},
      {&DeviceStats::requested_bytes, &restow_statistics::requested_bytes},
      {&DeviceStats::allocated_bytes, &restow_statistics::allocated_bytes},
      {&DeviceStats::active_bytes, &restow_statistics::allocated_bytes},
      {&DeviceStats::reserved_bytes, &restow_statistics::reserved_bytes},
  }};
  // PyTorch's allocator gives a request of a few MiB a segment of this size.
  static constexpr uint64_t kLargestRounding = uint64_t{20} << 20U;
  static constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  static constexpr auto kLarge = static_cast<size_t>(c10::CachingAllocator::StatType::LARGE_POOL);

  uint64_t share_of_total(double share) const {
    return share < 1 ? static_cast<uint64_t>(share * static_cast<double>(total_)) : RESTOW_NO_LIMIT;
  }

  uint64_t budget() const { return std::min(settings_.budget, share_of_total(settings_.share)); }

  void open_locked() {
    if (is_open_) {
      return;
    }
    total_ = native_.getMemoryInfo(index_).second;
    // PYTORCH_ALLOC_CONF may have set one.
    fraction_ = native_.getMemoryFraction(index_);
    limit_restow();
    if (settings_.overflow > 0) {
      check(restow_set_overflow(index_, settings_.overflow));
    }
    if (!settings_.journal.empty()) {
      check(restow_record(index_, settings_.journal_of(index_).c_str()));
    }
    is_open_.store(true, std::memory_order_release);
  }

  int64_t native_reserved() const { return native_stats_.reserved_bytes[kAll].current; }

  // With no limit this leaves alone a budget that CuPy's side has set.
  void limit_restow() {
    const bool has_limit = limit() != RESTOW_NO_LIMIT;
    if (has_limit || had_limit_) {
      const uint64_t theirs = std::min(limit(), static_cast<uint64_t>(native_reserved()));
      check(restow_set_budget(index_, has_limit ? limit() - theirs : RESTOW_NO_LIMIT));
    }
    had_limit_ = has_limit;
  }

  // Takes restow's peaks since the last call into the sum's, and reads PyTorch's share again.
  restow_statistics gather() {
    const restow_statistics own = read_statistics(index_);
    check(restow_reset_peaks(index_));
    // The backend `cudaMallocAsync` asks the driver for its figures, which a capture would refuse.
    std::optional<c10::cuda::CUDAStreamCaptureModeGuard> relaxed;
    if (native_asks_the_driver_) {
      relaxed.emplace(cudaStreamCaptureModeRelaxed);
    }
    const DeviceStats before = std::exchange(native_stats_, native_.getDeviceStats(index_));
    // What is lent counts in restow's figure.
    for (const size_t pool : {kAll, kLarge}) {
      c10::CachingAllocator::Stat &reserved = native_stats_.reserved_bytes.at(pool);
      reserved.current -= lent_;
      reserved.allocated -= ever_lent_;
      reserved.freed -= ever_lent_ + lent_at_reset_ - lent_;
    }
    for (size_t row = 0; row < kFigures.size(); row++) {
      const auto [their_field, our_field] = kFigures.at(row);
      const restow_counter counter = own.*our_field;
      for (const size_t pool : {kAll, kLarge}) {
        int64_t &peak = peaks_.at(row).at(pool);
        peak = std::max({
            peak,
            static_cast<int64_t>(counter.peak) + (before.*their_field).at(pool).current,
            static_cast<int64_t>(counter.now) + (native_stats_.*their_field).at(pool).current,
        });
      }
    }
    return own;
  }

  c10::DeviceIndex index_;
  CUDAAllocator &native_;
  const Settings &settings_;
  bool native_asks_the_driver_ = native_.name() != "native";
  std::mutex mutex_;
  std::atomic<bool> is_open_ = false;
  std::atomic<uint64_t> total_ = 0;
  std::atomic<double> fraction_ = 1;
  bool had_limit_ = false;
  std::atomic<int64_t> failures_ = 0;
  // The bytes that are lent now, those lent since the totals were last reset, and those that were then.
  std::atomic<int64_t> lent_ = 0;
  std::atomic<int64_t> ever_lent_ = 0;
  int64_t lent_at_reset_ = 0;
  std::atomic<uint64_t> driver_allocations_ = 0;
  DeviceStats native_stats_;
  // restow's figures when the totals were last reset.
  restow_statistics baseline_{};
  std::array<std::array<int64_t, kLarge + 1>, kFigures.size()> peaks_{};
};

}  // namespace restow

#endif
