// What PyTorch's memory snapshots show of restow's memory: where each tensor lies, and, while
// `_record_memory_history` is on, each event with its stack.
#ifndef RESTOW_HISTORY_H
#define RESTOW_HISTORY_H

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <ranges>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device.h"
#include "restow.h"

namespace restow {

using c10::CachingDeviceAllocator::CreateContextFn;
using c10::CachingDeviceAllocator::RecordContext;
using c10::CachingDeviceAllocator::SegmentInfo;
using c10::CachingDeviceAllocator::TraceEntry;
using Stack = std::shared_ptr<c10::GatheredContext>;

// The ranges that restow_list or restow_list_changes visits.
inline std::vector<restow_range> ranges(decltype(restow_list) list, c10::DeviceIndex device) {
  std::vector<restow_range> all;
  const auto keep = [](void *context, const restow_range *range) {
    static_cast<std::vector<restow_range> *>(context)->push_back(*range);
  };
  check(list(device, keep, &all));
  return all;
}

class History {
 public:
  // The compiled functions that this thread is in.
  static inline thread_local std::vector<std::string> compile_contexts;

  explicit History(CUDAAllocator &native) : native_(native) {}

  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  // Takes the arguments of `recordHistory`.
  void configure(int device_count, bool records, CreateContextFn gather, size_t most_entries,
                 RecordContext when, bool clears, const std::vector<std::string> &skipped) {
    const std::scoped_lock lock(mutex_);
    for (int device = 0; !is_on() && device < device_count; device++) {
      // The history begins with the segments as they are now.
      ranges(restow_list_changes, static_cast<c10::DeviceIndex>(device));
    }
    gather_ = gather;
    when_ = records ? when : RecordContext::NEVER;
    most_entries_ = std::max<size_t>(1, most_entries);
    skipped_.clear();
    for (const std::string &action : skipped) {
      skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    if (clears || !records) {
      entries_.clear();
    }
    if (!records) {
      live_.clear();
    }
    is_on_ = records;
  }

  void note_allocation(c10::DeviceIndex device, void *pointer, size_t size, void *stream) {
    Stack stack = gather(RecordContext::STATE);
    const Stack in_trace = when_ >= RecordContext::ALLOC ? stack : nullptr;
    const std::scoped_lock lock(mutex_);
    add_segment_changes(device, in_trace);
    add(TraceEntry::ALLOC, device, address_of(pointer), size, stream, in_trace);
    live_.insert_or_assign(address_of(pointer), Live{size, stream, std::move(stack)});
  }

  // Frees under the lock, so that no other thread records the address's next owner first.
  restow_status free_and_note(c10::DeviceIndex device, void *pointer, size_t rounded_size) {
    Stack stack = gather(RecordContext::ALL);
    const std::scoped_lock lock(mutex_);
    const auto known = live_.extract(address_of(pointer));
    const Live live = known ? known.mapped() : Live{rounded_size, nullptr, nullptr};
    if (!stack && when_ >= RecordContext::ALLOC) {
      stack = live.stack;
    }
    for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
      add(action, device, address_of(pointer), live.size, live.stream, stack);
    }
    const restow_status status = restow_free(pointer);
    add_segment_changes(device, stack);
    return status;
  }

  // For any other event. An out-of-memory event has the free bytes in place of an address.
  void note(TraceEntry::Action action, c10::DeviceIndex device, size_t address, size_t size,
            void *stream) {
    const Stack stack = gather(RecordContext::ALLOC);
    const std::scoped_lock lock(mutex_);
    add_segment_changes(device, stack);
    add(action, device, address, size, stream, stack);
  }

  // Follows a call that may have given memory back.
  void note_segments(c10::DeviceIndex device) {
    const Stack stack = gather(RecordContext::ALL);
    const std::scoped_lock lock(mutex_);
    add_segment_changes(device, stack);
  }

  Stack stack_of(const void *pointer) {
    const std::scoped_lock lock(mutex_);
    return stack_at(address_of(pointer));
  }

  void add_segments_to(std::vector<SegmentInfo> &segments, c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    if (is_on()) {
      add_segment_changes(device, nullptr);
    }
    for (const restow_range &range : ranges(restow_list, device)) {
      if (range.kind == RESTOW_ALLOCATION) {
        add_block(segments.back(), range);
        continue;
      }
      SegmentInfo &segment = segments.emplace_back();
      segment.device = device;
      segment.address = range.address;
      segment.is_large = segment.is_expandable = true;
      segment.total_size = segment.blocks.emplace_back().size = range.size;
    }
  }

  void add_entries_to(std::vector<TraceEntry> &trace, c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    const auto time = [](const TraceEntry &entry) { return entry.time_.t_; };
    const std::vector<TraceEntry> native = std::exchange(trace, {});
    std::ranges::merge(entries_[device], native, std::back_inserter(trace), {}, time, time);
    trace.erase(trace.begin(), trace.end() - std::ssize(trace | std::views::take(most_entries_)));
  }

 private:
  struct Live {
    size_t size;
    void *stream;
    Stack stack;
  };

  static size_t address_of(const void *pointer) { return reinterpret_cast<size_t>(pointer); }

  // Gathering may take Python's lock, so it is never done under ours.
  Stack gather(RecordContext level) const { return when_ >= level ? gather_.load()() : nullptr; }

  Stack stack_at(size_t address) const {
    const auto known = live_.find(address);
    return known == live_.end() ? nullptr : known->second.stack;
  }

  // Cuts an allocation out of the free block at the end of its segment.
  void add_block(SegmentInfo &segment, const restow_range &range) const {
    const size_t after = segment.address + segment.total_size - range.address - range.size;
    segment.blocks.back().size -= range.size + after;
    if (segment.blocks.back().size == 0) {
      segment.blocks.pop_back();
    }
    auto &block = segment.blocks.emplace_back();
    block.allocated = block.active = true;
    block.size = range.size;
    block.requested_size = range.requested;
    block.context_when_allocated = stack_at(range.address);
    segment.active_size = segment.allocated_size += range.size;
    segment.requested_size += range.requested;
    if (after > 0) {
      segment.blocks.emplace_back().size = after;
    }
  }

  void add_segment_changes(c10::DeviceIndex device, const Stack &stack) {
    for (const restow_range &range : ranges(restow_list_changes, device)) {
      const auto action =
          range.kind == RESTOW_GAINED ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP;
      add(action, device, range.address, range.size, nullptr, stack);
    }
  }

  void add(TraceEntry::Action action, c10::DeviceIndex device, size_t address, size_t size,
           void *stream, const Stack &stack) {
    if (skipped_.contains(action)) {
      return;
    }
    std::deque<TraceEntry> &entries = entries_[device];
    entries.emplace_back(action, device, address, size, stream, c10::MempoolId_t{}, 0, stack,
                         compile_contexts.empty() ? "N/A" : compile_contexts.back(),
                         native_.getUserMetadata());
    // In microseconds, as PyTorch's own entries are once they are in a snapshot.
    entries.back().time_.t_ = c10::getTime() / 1000;
    while (entries.size() > most_entries_) {
      entries.pop_front();
    }
  }

  CUDAAllocator &native_;
  std::atomic<bool> is_on_ = false;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::atomic<CreateContextFn> gather_ = nullptr;
  // Guards the rest.
  std::mutex mutex_;
  size_t most_entries_ = 1;
  std::set<TraceEntry::Action> skipped_;
  std::map<c10::DeviceIndex, std::deque<TraceEntry>> entries_;
  std::unordered_map<size_t, Live> live_;
};

}  // namespace restow

#endif
