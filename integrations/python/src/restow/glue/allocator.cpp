// PyTorch's CUDA allocator, over restow's C library.
//
// PyTorch's own allocator stays inside it. It is handed whatever goes to a private pool, so CUDA graphs,
// their checkpoints and `MemPool` keep their own code, and everything while the program has switched
// virtual memory or caching off. A pool that may have to page or sleep takes its segments from restow.
// Every cached pointer has this file's deleter, which is how PyTorch tells the allocator's memory from
// memory that it has only borrowed.
//
// The build defines HAS_name for each virtual function of the installed release.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/env.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "device.h"
#include "exiting.h"
#include "history.h"
#include "restow.h"
#include "sharing.h"
#include "workspaces.h"

namespace restow {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;

void release(void *pointer);

struct Found {
  DeviceIndex device;
  size_t size;
};

// Nothing, if the pointer is not restow's.
std::optional<Found> find(void *pointer) {
  int device = 0;
  size_t size = 0;
  const bool is_ours = restow_find(pointer, &device, &size) == RESTOW_OK;
  return is_ours ? std::optional(Found{static_cast<DeviceIndex>(device), size}) : std::nullopt;
}

void tell_profiler(void *pointer, DeviceIndex device, int64_t change) {
  const restow_statistics now = read_statistics(device);
  c10::reportMemoryUsageToProfiler(pointer, change, now.allocated_bytes.now,
                                   now.reserved_bytes.now, c10::Device(c10::kCUDA, device));
}

class Allocator : public CUDAAllocator {
 public:
  explicit Allocator(CUDAAllocator &native) : native_(native), history_(native) {}

  // Only before any device is used.
  void configure(Settings settings) { settings_ = std::move(settings); }
  void allow_virtual_memory(bool is_allowed) { allows_virtual_memory_ = is_allowed; }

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
    if (!caches_) {
      return native_.allocate(size);
    }
    const UntaggedWorkspace untagged(size);
    const DeviceIndex index = c10::cuda::current_device();
    void *pointer = allocate_on(index, c10::cuda::getCurrentCUDAStream(index), size);
    return {pointer, pointer, &release, c10::Device(c10::kCUDA, index)};
  }

  void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return caches_ ? allocate_on(c10::cuda::current_device(), stream, size)
                   : native_.raw_alloc_with_stream(size, stream);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void raw_delete(void *pointer) override {
    const bool is_recorded = history_.is_on();
    const auto found = is_recorded || c10::memoryProfilingEnabled() ? find(pointer) : std::nullopt;
    // Any other failure means a lost device, which the program's next CUDA call reports.
    if ((found && is_recorded ? history_.free_and_note(found->device, pointer, found->size)
                              : restow_free(pointer)) == RESTOW_BAD_POINTER) {
      native_.raw_delete(pointer);
      note_native();
      return;
    }
    if (found && c10::memoryProfilingEnabled()) {
      tell_profiler(pointer, found->device, -static_cast<int64_t>(found->size));
    }
    if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
  }

  using CUDAAllocator::recordStream;
  void recordStream(const DataPtr &data, c10::cuda::CUDAStream stream) override {
    if (data.get() == nullptr || data.get_deleter() != &release) {
      native_.recordStream(data, stream);
      return;
    }
    // PyTorch's own allocator also needs the stream to exist when the tensor is freed.
    const restow_status status = restow_note_lasting_use(data.get(), stream.device_index(), stream);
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
    for (DeviceIndex index = 0; pool == MempoolId_t{} && index < std::ssize(devices_); index++) {
      check(restow_trim(index));
      if (history_.is_on()) {
        history_.note_segments(index);
      }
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

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    caching::SnapshotInfo info = native_.snapshot(pool, include_traces);
    info.config_metadata.expandable_segments = allows_virtual_memory_;
    for (DeviceIndex index = 0; pool == MempoolId_t{} && index < std::ssize(devices_); index++) {
      history_.add_segments_to(info.segments, index);
      if (history_.is_on() && index < std::ssize(info.device_traces)) {
        history_.add_entries_to(info.device_traces[static_cast<uint8_t>(index)], index);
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
    const auto lender = lender_for(index, pool);
    if (lender) {
      native_.createOrIncrefPool(index, pool, lender);
    }
    native_.beginAllocateToPool(index, pool, takes);
    if (lender) {
      native_.releasePool(index, pool);
    }
    const std::scoped_lock lock(mutex_);
    routes_.push_back({index, pool, std::move(takes), borrowers_.contains({index, pool})});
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
    if (const std::scoped_lock lock(mutex_);
        borrowers_.contains({index, pool}) && native_.getPoolUseCount(index, pool) == 1) {
      borrowers_.erase({index, pool});
    }
    native_.releasePool(index, pool);
  }
  int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override {
    return native_.getPoolUseCount(index, pool);
  }
  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(index, pool, source ? std::move(source) : lender_for(index, pool));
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

  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool is_used) override {
    native_.setUseOnOOM(index, pool, is_used);
    if (is_used) {
      has_lending_pool_ = true;
    }
  }

  bool isEnabled() const override { return native_.isEnabled(); }
  void enable(bool caches) override {
    native_.enable(caches);
    caches_ = native_caches();
  }

  // Other processes.

  caching::ShareableHandle shareIpcHandle(void *pointer) override {
    has_shared_ = true;
    const char *ticket = nullptr;
    size_t offset = 0;
    const restow_status status = restow_share(pointer, &ticket, &offset);
    if (status == RESTOW_BAD_POINTER) {
      return native_.shareIpcHandle(pointer);
    }
    check(status);
    return {static_cast<ptrdiff_t>(offset), ticket};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return handle.starts_with(RESTOW_TICKET_START) ? received_.open(handle)
                                                   : native_.getIpcDevPtr(std::move(handle));
  }

  // The history.

  bool isHistoryEnabled() override { return history_.is_on(); }
  void recordHistory(bool records, CreateContextFn gather, size_t most_entries, RecordContext when,
                     bool clears, const std::vector<std::string> &skipped) override {
    native_.recordHistory(records, gather, most_entries, when, clears, skipped);
    history_.configure(static_cast<int>(devices_.size()), records, gather, most_entries, when, clears,
                       skipped);
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    TORCH_WARN_ONCE(
        "restow: allocator hooks, such as NCCL's buffer registration, see only the tensors that "
        "are made under `torch.cuda.use_mem_pool`.");
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &notes) override {
    native_.recordAnnotation(notes);
  }
  void pushCompileContext(std::string &context) override {
    native_.pushCompileContext(context);
    History::compile_contexts.push_back(context);
  }
  void popCompileContext() override {
    native_.popCompileContext();
    if (!History::compile_contexts.empty()) {
      History::compile_contexts.pop_back();
    }
  }
  void setUserMetadata(const std::string &text) override { native_.setUserMetadata(text); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
#endif
#ifdef HAS_annotateMemory
  void annotateMemory(const void *pointer, const std::string &text) override {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only looked up.
    const auto found = find(const_cast<void *>(pointer));
    if (!found) {
      native_.annotateMemory(pointer, text);
    } else if (history_.is_on()) {
      const std::string before = native_.getUserMetadata();
      native_.setUserMetadata(text);
      const auto address = reinterpret_cast<size_t>(pointer);
      history_.note(TraceEntry::ANNOTATE, found->device, address, found->size, nullptr);
      native_.setUserMetadata(before);
    }
  }
#endif
#ifdef HAS_getContextForPointer
  Stack getContextForPointer(const void *pointer) override {
    const Stack own = history_.stack_of(pointer);
    return own ? own : native_.getContextForPointer(pointer);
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
    bool borrows;
  };

  // Where the requests of a stream go.
  enum class Source : uint8_t { kRestow, kPyTorch, kBorrowingPool };

  // The source of a new pool's segments, if that should be restow. Otherwise they are plain memory, as
  // some libraries need them to be.
  std::shared_ptr<CUDAAllocator> lender_for(DeviceIndex index, MempoolId_t pool);

  Device &device(DeviceIndex index) {
    TORCH_CHECK(0 <= index && index < std::ssize(devices_), "restow: there is no CUDA device ",
                static_cast<int>(index), ", or PyTorch has not started CUDA");
    return devices_[static_cast<uint8_t>(index)];
  }

  bool native_caches() const {
    // `isEnabled` does not tell of the variable.
    return native_.isEnabled() && c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true;
  }

  // PyTorch keeps a shared tensor until its receivers are done, and frees it when the allocator asks.
  static void free_what_receivers_have_released() {
    for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
  }

  void note_native() { std::ranges::for_each(devices_, &Device::note_native); }

  void adopt(DataPtr &data) const {
    TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_.raw_deleter(), &release));
  }

  Source source_for(DeviceIndex index, cudaStream_t stream) {
    const std::scoped_lock lock(mutex_);
    // As in PyTorch, the route that was begun last wins.
    const auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route &route) {
      return route.device == index && route.takes(stream);
    });
    if (route == routes_.rend()) {
      return allows_virtual_memory_ ? Source::kRestow : Source::kPyTorch;
    }
    return route->borrows ? Source::kBorrowingPool : Source::kPyTorch;
  }

  void *allocate_on(DeviceIndex index, cudaStream_t stream, size_t size) {
    if (size == 0) {
      return nullptr;
    }
    device(index).open();
    if (has_routes_ || !allows_virtual_memory_) {
      if (const Source source = source_for(index, stream); source != Source::kRestow) {
        return allocate_natively(index, stream, size, source);
      }
    }
    if (has_shared_ && device(index).has_grown()) {
      free_what_receivers_have_released();
    }
    void *pointer = nullptr;
    restow_status status = restow_allocate(index, stream, size, &pointer);
    if (status == RESTOW_OUT_OF_MEMORY) {
      free_what_receivers_have_released();
      // Graphs that are gone may have left memory. It cannot be freed during a capture.
      if (!has_routes_) {
        native_.emptyCache();
        note_native();
      }
      status = restow_allocate(index, stream, size, &pointer);
    }
    if (status == RESTOW_OUT_OF_MEMORY) {
      if (has_lending_pool_) {
        return allocate_natively(index, stream, size, Source::kPyTorch);
      }
      fail(index, stream, size);
    }
    check(status);
    if (history_.is_on()) {
      history_.note_allocation(index, pointer, size, stream);
    }
    if (const auto profiled = c10::memoryProfilingEnabled() ? find(pointer) : std::nullopt) {
      tell_profiler(pointer, index, static_cast<int64_t>(profiled->size));
    }
    if (const auto *sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    return pointer;
  }

  void *allocate_natively(DeviceIndex index, cudaStream_t stream, size_t size, Source source) {
    void *pointer = ask_pytorch(index, stream, size, source);
    if (pointer == nullptr && source == Source::kPyTorch) {
      check(restow_trim(index));
      device(index).page_out_for_native(size);
      pointer = ask_pytorch(index, stream, size, source);
      device(index).restore_limit();
    }
    if (pointer == nullptr) {
      fail(index, stream, size);
    }
    // A pool may hand out a cached part of a segment that is asleep.
    if (source == Source::kBorrowingPool && restow_use_loan(pointer) != RESTOW_OK) {
      native_.raw_delete(pointer);
      fail(index, stream, size);
    }
    // It counts among the operands of the operation that is running.
    restow_begin_operation(&pointer, 1);
    restow_end_operation();
    return pointer;
  }

  // Null if PyTorch's allocator has no room.
  void *ask_pytorch(DeviceIndex index, cudaStream_t stream, size_t size, Source source) {
    try {
      device(index).limit_native(source == Source::kBorrowingPool);
      void *pointer = native_.raw_alloc_with_stream(size, stream);
      device(index).note_native();
      return pointer;
    } catch (const c10::OutOfMemoryError &) {
      return nullptr;
    }
  }

  [[noreturn]] void fail(DeviceIndex index, cudaStream_t stream, size_t size) {
    using c10::CachingAllocator::format_size;
    device(index).count_failure();
    const auto [free, total] = getMemoryInfo(index);
    const restow_statistics own = read_statistics(index);
    const uint64_t in_pools = device(index).in_plain_pools();
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), own.allocated_bytes.now,
                                     own.reserved_bytes.now, c10::Device(c10::kCUDA, index));
    if (history_.is_on()) {
      history_.note(TraceEntry::OOM, index, free, size, stream);
    }
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto &observer : observers) {
      observer(index, size, std::min<uint64_t>(total, device(index).limit()), free);
    }
    // Libraries that retry with a smaller batch look for these first words.
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                     format_size(size), ". ",
                     device(index).describe_limit(size, own.reserved_bytes.now + in_pools, free),
                     device(index).describe_overflow(),
                     " restow: ", format_size(own.allocated_bytes.now), " is in tensors (",
                     format_size(own.overflow_bytes.now), " of that on the host) and ",
                     format_size(own.reserved_bytes.now), " is reserved, besides ",
                     format_size(in_pools), " in PyTorch's own pools.");
  }

  CUDAAllocator &native_;
  Settings settings_;
  History history_;
  Received received_;
  // It grows only in `init`, which PyTorch calls before anything else.
  std::deque<Device> devices_;
  // Guards the next four.
  std::mutex mutex_;
  std::shared_ptr<CUDAAllocator> lender_;
  std::set<std::pair<DeviceIndex, MempoolId_t>> borrowers_;
  std::vector<Route> routes_;
  std::vector<caching::OutOfMemoryObserver> observers_;
  std::atomic<bool> has_routes_ = false;
  std::atomic<bool> caches_ = native_caches();
  std::atomic<bool> allows_virtual_memory_ = true;
  std::atomic<bool> has_lending_pool_ = false;
  std::atomic<bool> has_shared_ = false;
};

// What a private pool takes its segments from. PyTorch calls only these functions of it.
class Lender final : public Allocator {
 public:
  Lender(CUDAAllocator &native, std::deque<Device> &devices) : Allocator(native), owners_(devices) {}

  void *raw_alloc(size_t size) override {
    const DeviceIndex index = c10::cuda::current_device();
    void *segment = nullptr;
    if (restow_lend(index, size, &segment) == RESTOW_OK) {
      Device &owner = owners_[static_cast<uint8_t>(index)];
      owner.note_loan(static_cast<int64_t>(size));
      const std::scoped_lock lock(loans_mutex_);
      loans_[segment] = {&owner, static_cast<int64_t>(size)};
    }
    return segment;
  }

  void *raw_alloc_with_stream(size_t size, cudaStream_t /*stream*/) override {
    return raw_alloc(size);
  }

  void raw_delete(void *segment) override {
    const std::scoped_lock lock(loans_mutex_);
    const auto [owner, size] = loans_.extract(segment).mapped();
    owner->note_loan(-size);
    restow_take_back(segment);
  }

 private:
  std::deque<Device> &owners_;
  std::mutex loans_mutex_;
  std::map<void *, std::pair<Device *, int64_t>> loans_;
};

std::shared_ptr<CUDAAllocator> Allocator::lender_for(DeviceIndex index, MempoolId_t pool) {
  const bool may_leave = settings_.overflow > 0 || restow_get_tag() != nullptr;
  if (!may_leave || !allows_virtual_memory_ || native_.name() != "native") {
    return nullptr;
  }
  try {
    native_.getPoolUseCount(index, pool);
    return nullptr;
  } catch (const c10::Error &) {
    // PyTorch has no other way to say that a pool does not exist yet.
    const std::scoped_lock lock(mutex_);
    borrowers_.insert({index, pool});
    return lender_ ? lender_ : lender_ = std::make_shared<Lender>(native_, devices_);
  }
}

// It is never destroyed, since tensors are freed until the process is gone.
Allocator *installed = nullptr;

void release(void *pointer) { installed->raw_delete(pointer); }

}  // namespace
}  // namespace restow

// Installs restow, or gives it other settings. False if PyTorch has a third party's allocator.
extern "C" [[gnu::visibility("default")]] bool restow_torch_install(uint64_t budget, double share,
                                                                    uint64_t overflow,
                                                                    const char *journal,
                                                                    int (*is_python_ending)()) {
  using restow::installed;
  restow::CUDAAllocator &native = *restow::caching::get();
  if (installed == nullptr) {
    if (native.name() != "native" && native.name() != "cudaMallocAsync") {
      return false;
    }
    restow_initialize();
    restow::let_daemon_threads_sleep_at_exit(is_python_ending);
    installed = new restow::Allocator(native);
    // A process that receives a shared tensor may have started CUDA already.
    if (native.initialized()) {
      installed->init(c10::cuda::device_count());
    }
    restow::caching::allocator.store(installed);
    // PyTorch ignores a priority below its own, which differs between releases.
    c10::SetAllocator(c10::kCUDA, installed, UINT8_MAX);
  }
  installed->configure({budget, share, overflow, journal});
  return true;
}

extern "C" [[gnu::visibility("default")]] void restow_torch_allow_virtual_memory(bool is_allowed) {
  restow::installed->allow_virtual_memory(is_allowed);
}
