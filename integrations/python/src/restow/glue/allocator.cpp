// PyTorch's CUDA allocator, over restow's C library.
//
// PyTorch's own allocator stays inside it, and is handed whatever goes to a private pool. So CUDA
// graphs, their checkpoints and `MemPool` keep their own code. Every pointer has this file's deleter,
// which is how PyTorch tells the allocator's memory from memory that it has only borrowed.
//
// The build defines HAS_name for each virtual function of the installed release.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"
#include "restow.h"

namespace restow {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;

void release(void *pointer);

struct Found {
  int device = 0;
  size_t size = 0;
};

// Nothing, if the pointer is not restow's.
std::optional<Found> find(void *pointer) {
  Found found;
  const bool is_ours = restow_find(pointer, &found.device, &found.size) == RESTOW_OK;
  return is_ours ? std::optional(found) : std::nullopt;
}

void tell_profiler(void *pointer, DeviceIndex device, int64_t change) {
  const restow_statistics now = read_statistics(device);
  c10::reportMemoryUsageToProfiler(pointer, change, now.allocated_bytes.now,
                                   now.reserved_bytes.now, c10::Device(c10::kCUDA, device));
}

class Allocator final : public CUDAAllocator {
 public:
  Allocator(CUDAAllocator &native, Settings settings)
      : native_(native), settings_(std::move(settings)) {}

  std::string name() override { return "restow"; }
  bool initialized() override { return native_.initialized(); }

  void init(int device_count) override {
    native_.init(device_count);
    while (std::ssize(devices_) < device_count) {
      devices_.emplace_back(static_cast<DeviceIndex>(devices_.size()), native_, settings_);
    }
  }

  // Allocating and freeing.

  DataPtr allocate(size_t size) override {
    const DeviceIndex index = c10::cuda::current_device();
    void *pointer = allocate_on(index, c10::cuda::getCurrentCUDAStream(index), size);
    return {pointer, pointer, &release, c10::Device(c10::kCUDA, index)};
  }

  void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return allocate_on(c10::cuda::current_device(), stream, size);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void raw_delete(void *pointer) override {
    const auto profiled = c10::memoryProfilingEnabled() ? find(pointer) : std::nullopt;
    // Any other failure means a lost device, which the program's next CUDA call reports.
    if (restow_free(pointer) == RESTOW_BAD_POINTER) {
      native_.raw_delete(pointer);
      note_native();
      return;
    }
    if (profiled) {
      const auto index = static_cast<DeviceIndex>(profiled->device);
      tell_profiler(pointer, index, -static_cast<int64_t>(profiled->size));
    }
    if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
  }

  using CUDAAllocator::recordStream;
  void recordStream(const DataPtr &data, c10::cuda::CUDAStream stream) override {
    if (data.get() == nullptr || data.get_deleter() != &release) {
      return;
    }
    const restow_status status = restow_note_use(data.get(), stream.device_index(), stream);
    if (status != RESTOW_BAD_POINTER) {
      check(status);
      return;
    }
    // PyTorch's allocator heeds only a pointer with its own deleter. With no context, none is run.
    native_.recordStream(DataPtr(data.get(), nullptr, native_.raw_deleter(), data.device()), stream);
  }

  void *getBaseAllocation(void *pointer, size_t *size) override {
    const auto found = find(pointer);
    if (!found) {
      return native_.getBaseAllocation(pointer, size);
    }
    if (size != nullptr) {
      *size = found->size;
    }
    return pointer;
  }

  void emptyCache(MempoolId_t pool) override {
    native_.emptyCache(pool);
    note_native();
    for (int index = 0; pool == MempoolId_t{} && index < std::ssize(devices_); index++) {
      check(restow_trim(index));
    }
  }

  // Limits and figures.

  double getMemoryFraction(DeviceIndex index) override { return device(index).fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex index) override {
    device(index).set_fraction(fraction);
  }
  DeviceStats getDeviceStats(DeviceIndex index) override { return device(index).statistics(); }
  void resetAccumulatedStats(DeviceIndex index) override { device(index).reset_totals(); }
  void resetPeakStats(DeviceIndex index) override { device(index).reset_peaks(); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return native_.getMemoryInfo(index);
  }

  // cuDNN asks how large a workspace it may try.
  void cacheInfo(DeviceIndex index, size_t *largest) override {
    device(index).open();
    const restow_statistics own = read_statistics(index);
    const uint64_t used = own.allocated_bytes.now - own.overflow_bytes.now;
    const uint64_t within_reach = getMemoryInfo(index).first + own.reserved_bytes.now;
    const uint64_t most = std::min(within_reach, device(index).limit());
    *largest = std::max<size_t>(*largest, most - std::min(most, used));
  }

  // All of restow's memory on a device is shown as one segment, with one used and one free block.
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    caching::SnapshotInfo info = native_.snapshot(pool, include_traces);
    for (DeviceIndex index = 0; pool == MempoolId_t{} && index < std::ssize(devices_); index++) {
      const restow_statistics own = read_statistics(index);
      caching::SegmentInfo segment;
      segment.device = index;
      segment.is_large = true;
      segment.total_size = own.reserved_bytes.now + own.overflow_bytes.now;
      segment.allocated_size = segment.active_size = own.allocated_bytes.now;
      segment.requested_size = own.requested_bytes.now;
      segment.blocks.resize(2);
      segment.blocks[0].allocated = segment.blocks[0].active = true;
      segment.blocks[0].size = segment.allocated_size;
      segment.blocks[0].requested_size = segment.requested_size;
      segment.blocks[1].size = segment.total_size - segment.allocated_size;
      if (segment.total_size > 0) {
        info.segments.push_back(std::move(segment));
      }
    }
    return info;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    const std::scoped_lock lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // Several devices.

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native_.enablePeerAccess(user, owner);
    check(restow_allow_peer(owner, user));
  }

  cudaError_t memcpyAsync(void *target, int target_device, const void *source, int source_device,
                          size_t size, cudaStream_t stream, bool are_peers) override {
    // Without peer access, only the second form can copy virtual memory between devices.
    return are_peers || target_device == source_device
               ? cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(target, target_device, source, source_device, size, stream);
  }

  // Private pools.

  void beginAllocateToPool(DeviceIndex index, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> takes) override {
    native_.beginAllocateToPool(index, pool, takes);
    const std::scoped_lock lock(mutex_);
    routes_.push_back({index, pool, std::move(takes)});
    has_routes_ = true;
  }

  void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override {
    native_.endAllocateToPool(index, pool);
    const std::scoped_lock lock(mutex_);
    const auto route = std::ranges::find_if(
        routes_, [&](const Route &route) { return route.device == index && route.pool == pool; });
    if (route != routes_.end()) {
      routes_.erase(route);
    }
    has_routes_ = !routes_.empty();
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex index, std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta = native_.setCheckpointPoolState(index, std::move(state));
    for (DataPtr &data : delta.dataptrs_allocd) {
      adopt(data);
    }
    note_native();
    return delta;
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index,
                                                              MempoolId_t pool) override {
    return native_.getCheckpointState(index, pool);
  }
  void releasePool(DeviceIndex index, MempoolId_t pool) override {
    native_.releasePool(index, pool);
  }
  int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override {
    return native_.getPoolUseCount(index, pool);
  }
  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(index, pool, std::move(source));
  }
  void setNoSplit(DeviceIndex index, MempoolId_t pool) override { native_.setNoSplit(index, pool); }
  bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool,
                                const std::unordered_set<void *> &expected) override {
    return native_.checkPoolLiveAllocations(index, pool, expected);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
    return native_.getExpandableSegmentSizes(index);
  }
#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex index) override { native_.markCaptureBegin(index); }
  void markCaptureEnd(DeviceIndex index) override { native_.markCaptureEnd(index); }
#endif
#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex index) override { return native_.isCaptureContext(index); }
#endif
#ifdef HAS_allocateWithAddress
  DataPtr allocateWithAddress(size_t size, void *address) override {
    DataPtr data = native_.allocateWithAddress(size, address);
    adopt(data);
    note_native();
    return data;
  }
#endif
#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(DeviceIndex index, cudaStream_t stream, MempoolId_t pool,
                                bool is_small, size_t address, size_t reserved, size_t size,
                                caching::Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>> &mapped) override {
    native_.restoreExpandableSegment(index, stream, pool, is_small, address, reserved, size,
                                     handle_type, mapped);
    note_native();
  }
#endif

  // What restow cannot do.

  caching::ShareableHandle shareIpcHandle(void *pointer) override {
    TORCH_CHECK(!find(pointer),
                "restow: a CUDA tensor cannot be shared with another process. Send `tensor.cpu()`, "
                "or make the tensor under `torch.cuda.use_mem_pool`.");
    return native_.shareIpcHandle(pointer);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }

  bool isEnabled() const override { return true; }
  void enable(bool caches) override {
    TORCH_CHECK(caches, "restow: caching cannot be turned off. Run without restow for that.");
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool is_used) override {
    TORCH_CHECK(!is_used,
                "restow: other allocations cannot take a MemPool's memory. Leave out `use_on_oom`.");
    native_.setUseOnOOM(index, pool, is_used);
  }

  bool isHistoryEnabled() override { return false; }
  void recordHistory(bool records, caching::CreateContextFn /*context*/, size_t /*entries*/,
                     caching::RecordContext /*when*/, bool /*clears*/,
                     const std::vector<std::string> & /*skipped*/) override {
    TORCH_CHECK(!records,
                "restow: PyTorch's memory history cannot be recorded. Record a journal with "
                "`python -m restow --journal FILE`, and open it with `restow map`.");
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    TORCH_WARN_ONCE(
        "restow: allocator hooks, such as NCCL's buffer registration, see only the tensors that "
        "are made under `torch.cuda.use_mem_pool`.");
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

  // These feed only the history, which is never recorded, or watch PyTorch's own pools.

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &notes) override {
    native_.recordAnnotation(notes);
  }
  void pushCompileContext(std::string &context) override { native_.pushCompileContext(context); }
  void popCompileContext() override { native_.popCompileContext(); }
  void setUserMetadata(const std::string &text) override { native_.setUserMetadata(text); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return false; }
#endif
#ifdef HAS_annotateMemory
  void annotateMemory(const void *pointer, const std::string &text) override {
    CUDAAllocator::annotateMemory(pointer, text);
  }
#endif
#ifdef HAS_getContextForPointer
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void * /*pointer*/) override {
    return nullptr;
  }
#endif
#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif

  void copy_data(void *target, const void *source, size_t size) const override {
    native_.copy_data(target, source, size);
  }

 private:
  // Sends the allocations of some streams or threads to a private pool.
  struct Route {
    DeviceIndex device;
    MempoolId_t pool;
    std::function<bool(cudaStream_t)> takes;
  };

  Device &device(DeviceIndex index) {
    TORCH_CHECK(0 <= index && index < std::ssize(devices_), "restow: there is no CUDA device ",
                static_cast<int>(index), ", or PyTorch has not started CUDA");
    return devices_[static_cast<uint8_t>(index)];
  }

  void note_native() { std::ranges::for_each(devices_, &Device::note_native); }

  void adopt(DataPtr &data) const {
    TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_.raw_deleter(), &release));
  }

  bool is_routed(DeviceIndex index, cudaStream_t stream) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(
        routes_, [&](const Route &route) { return route.device == index && route.takes(stream); });
  }

  void *allocate_on(DeviceIndex index, cudaStream_t stream, size_t size) {
    if (size == 0) {
      return nullptr;
    }
    device(index).open();
    if (has_routes_ && is_routed(index, stream)) {
      return allocate_in_pool(index, stream, size);
    }
    void *pointer = nullptr;
    restow_status status = restow_allocate(index, stream, size, &pointer);
    // Graphs that are gone may have left memory. It cannot be freed during a capture.
    if (status == RESTOW_OUT_OF_MEMORY && !has_routes_) {
      native_.emptyCache();
      note_native();
      status = restow_allocate(index, stream, size, &pointer);
    }
    if (status == RESTOW_OUT_OF_MEMORY) {
      fail(index, size, restow_last_error());
    }
    check(status);
    if (const auto profiled = c10::memoryProfilingEnabled() ? find(pointer) : std::nullopt) {
      tell_profiler(pointer, index, static_cast<int64_t>(profiled->size));
    }
    if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    return pointer;
  }

  void *allocate_in_pool(DeviceIndex index, cudaStream_t stream, size_t size) {
    for (bool has_trimmed = false;; has_trimmed = true) {
      try {
        device(index).limit_native();
        void *pointer = native_.raw_alloc_with_stream(size, stream);
        device(index).note_native();
        return pointer;
      } catch (const c10::OutOfMemoryError &) {
        if (has_trimmed) {
          fail(index, size, "restow: a graph's or MemPool's own memory has no room to grow");
        }
        check(restow_trim(index));
      }
    }
  }

  [[noreturn]] void fail(DeviceIndex index, size_t size, const std::string &why) {
    using c10::CachingAllocator::format_size;
    device(index).count_failure();
    const auto [free, total] = getMemoryInfo(index);
    const restow_statistics own = read_statistics(index);
    const auto in_pools = static_cast<uint64_t>(native_.getDeviceStats(index).reserved_bytes[0].current);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), own.allocated_bytes.now,
                                     own.reserved_bytes.now, c10::Device(c10::kCUDA, index));
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto &observer : observers) {
      observer(index, size, std::min<uint64_t>(total, device(index).limit()), free);
    }
    // Libraries that retry with a smaller batch look for these first words.
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                     format_size(size), ". GPU ", static_cast<int>(index), " has ",
                     format_size(total), ", of which ", format_size(free), " is free and ",
                     format_size(in_pools), " is in private pools. ", why);
  }

  CUDAAllocator &native_;
  Settings settings_;
  // It grows only in `init`, which PyTorch calls before anything else.
  std::deque<Device> devices_;
  // Guards the two lists.
  std::mutex mutex_;
  std::vector<Route> routes_;
  std::vector<caching::OutOfMemoryObserver> observers_;
  std::atomic<bool> has_routes_ = false;
};

// It is never destroyed, since tensors are freed until the process is gone.
Allocator *installed = nullptr;

void release(void *pointer) { installed->raw_delete(pointer); }

}  // namespace
}  // namespace restow

// Returns null, or why restow was not installed.
extern "C" [[gnu::visibility("default")]] const char *restow_torch_install(uint64_t budget,
                                                                           uint64_t overflow,
                                                                           const char *journal) {
  restow::CUDAAllocator &native = *restow::caching::get();
  // `isEnabled` does not tell of the variable.
  const bool is_uncached = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  if (native.name() != "native" || !native.isEnabled() || is_uncached) {
    return "restow: PyTorch has been given another allocator, or none. Take `backend` out of "
           "PYTORCH_ALLOC_CONF, unset PYTORCH_NO_CUDA_MEMORY_CACHING, and do not call "
           "change_current_allocator.";
  }
  restow::installed = new restow::Allocator(native, {budget, overflow, journal});
  restow::caching::allocator.store(restow::installed);
  // PyTorch ignores a priority below its own, which differs between releases.
  c10::SetAllocator(c10::kCUDA, restow::installed, UINT8_MAX);
  return nullptr;
}
