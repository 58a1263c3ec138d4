// The glue within PyTorch's real core libraries, on the stand-in driver. Its devices 0 and 2 have
// virtual memory. The CUDA runtime cannot start on it, so the few calls that are needed are here.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string_view>

namespace {

constexpr size_t kMiB = size_t{1024} * 1024;
constexpr size_t kTotal = 2048 * kMiB;
int current_device = 0;
void *last_plain = nullptr;

template <typename Error>
bool throws(std::string_view words, const std::function<void()> &call) {
  try {
    call();
  } catch (const Error &error) {
    return std::string_view(error.what()).find(words) != std::string_view::npos;
  }
  return false;
}

}  // namespace

// libtorch_cuda would set this.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

// libtorch_cuda allocates cuBLAS's workspace in a function of this name.
namespace at::cuda {
[[gnu::noinline]] c10::DataPtr getCUDABlasLtWorkspace() {
  return c10::cuda::CUDACachingAllocator::get()->allocate(4 * kMiB);
}
}  // namespace at::cuda

extern "C" {

bool restow_torch_install(uint64_t budget, double share, uint64_t overflow, const char *journal,
                          int (*is_python_ending)());
void restow_torch_allow_virtual_memory(bool is_allowed);
void restow_set_tag(const char *tag);
int restow_sleep(int device, const char *tag, bool discards);
int restow_wake(int device, const char *tag);

cudaError_t cudaGetDeviceCount(int *count) { return *count = 3, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = kTotal, cudaSuccess; }
// Triton's headers may be of an older CUDA, which renames this and has more fields.
#undef cudaGetDeviceProperties
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int /*device*/) {
  properties->totalGlobalMem = kTotal;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -1, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaMalloc(void **pointer, size_t size) {
  return *pointer = last_plain = std::aligned_alloc(kMiB, size), cudaSuccess;
}
cudaError_t cudaFree(void *pointer) { return std::free(pointer), cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int /*peer*/, unsigned /*flags*/) { return cudaSuccess; }

}  // extern "C"

int main() try {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  TORCH_CHECK(restow_torch_install(UINT64_MAX, 0.5, 0, "", [] { return 0; }));
  auto &allocator = *c10::cuda::CUDACachingAllocator::get();
  TORCH_CHECK(c10::GetAllocator(c10::kCUDA) == &allocator && allocator.name() == "restow");
  allocator.init(3);
  const auto allocated = [&](c10::DeviceIndex device) {
    return allocator.getDeviceStats(device).allocated_bytes[0];
  };
  const auto reserved = [&] { return allocator.getDeviceStats(0).reserved_bytes[0]; };
  const auto is_too_much = [&](size_t size) {
    return throws<c10::OutOfMemoryError>("restow: ", [&] { allocator.allocate(size); });
  };

  // Figures, peaks and the cache.
  c10::DataPtr kept = allocator.allocate(2 * kMiB);
  allocator.allocate(100 * kMiB).clear();
  TORCH_CHECK(allocated(0).current == 2 * kMiB && allocated(0).peak == 102 * kMiB);
  allocator.emptyCache();
  TORCH_CHECK(reserved().current == 2 * kMiB && reserved().peak == 102 * kMiB);
  allocator.resetPeakStats(0);
  TORCH_CHECK(reserved().peak == 2 * kMiB && allocator.allocate(0).get() == nullptr);

  // Each tensor has its own block, and the history has each event.
  using c10::CachingDeviceAllocator::RecordContext;
  using c10::CachingDeviceAllocator::TraceEntry;
  const auto gather = [] { return std::make_shared<c10::GatheredContext>(); };
  allocator.recordHistory(true, gather, 100, RecordContext::ALL, false, {});
  c10::DataPtr second = allocator.allocate(3 * kMiB);
  allocator.allocate(20 * kMiB).clear();
  allocator.emptyCache();
  const auto snapshot = allocator.snapshot();
  std::set<void *> blocks;
  for (const auto &segment : snapshot.segments) {
    size_t address = segment.address;
    for (const auto &block : segment.blocks) {
      if (block.allocated) {
        blocks.insert(std::bit_cast<void *>(address));
        TORCH_CHECK((block.context_when_allocated != nullptr) == (block.size == 3 * kMiB));
      }
      address += block.size;
    }
    TORCH_CHECK(address == segment.address + segment.total_size);
  }
  TORCH_CHECK(blocks == std::set({kept.get(), second.get()}));
  std::vector<TraceEntry::Action> actions;
  std::ranges::transform(snapshot.device_traces[0], back_inserter(actions), &TraceEntry::action_);
  std::erase(actions, TraceEntry::SNAPSHOT);
  actions.erase(std::ranges::unique(actions).begin(), actions.end());
  TORCH_CHECK(actions == std::vector({TraceEntry::SEGMENT_MAP, TraceEntry::ALLOC,
                                      TraceEntry::SEGMENT_MAP, TraceEntry::ALLOC,
                                      TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED,
                                      TraceEntry::SEGMENT_UNMAP}));
  allocator.recordHistory(false, nullptr, 1, RecordContext::NEVER, false, {});

  // A shared tensor is seen through its ticket.
  const auto [offset, ticket] = allocator.shareIpcHandle(second.get());
  *static_cast<char *>(second.get()) = 7;
  TORCH_CHECK(static_cast<char *>(allocator.getIpcDevPtr(ticket).get())[offset] == 7);
  second.clear();

  // With virtual memory switched off, PyTorch's own allocator serves.
  restow_torch_allow_virtual_memory(false);
  c10::DataPtr plain = allocator.allocate(20 * kMiB);
  restow_torch_allow_virtual_memory(true);
  TORCH_CHECK(plain.get() == last_plain && allocator.allocate(20 * kMiB).get() != last_plain);
  plain.clear();
  allocator.emptyCache();

  // A refusal leads with the limit that was met.
  const auto is_refused_by = [&](const std::string &words, size_t size) {
    return throws<c10::OutOfMemoryError>("GiB. " + words, [&] { allocator.allocate(size); });
  };
  TORCH_CHECK(is_refused_by("restow's budget allows 1024.00 MiB on GPU 0", 1100 * kMiB));
  allocator.setMemoryFraction(0.25, 0);
  TORCH_CHECK(is_refused_by("The memory fraction allows 512.00 MiB", 1100 * kMiB));
  allocator.resetAccumulatedStats(0);
  allocator.resetPeakStats(0);

  // One limit covers restow's memory and a private pool's, and each gives way to the other.
  allocator.setMemoryFraction(0.125, 0);
  TORCH_CHECK(is_too_much(256 * kMiB) && !is_too_much(254 * kMiB));
  const c10::MempoolId_t pool{0, 1};
  allocator.beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  c10::DataPtr in_pool = allocator.allocate(128 * kMiB);
  TORCH_CHECK(is_too_much(128 * kMiB));
  allocator.endAllocateToPool(0, pool);
  TORCH_CHECK(allocated(0).current == 130 * kMiB && reserved().peak <= int64_t{256 * kMiB});
  TORCH_CHECK(allocator.snapshot(pool).segments.size() == 1 && is_too_much(128 * kMiB));
  allocator.recordStream(in_pool, c10::cuda::getDefaultCUDAStream(0));
  in_pool.clear();
  allocator.releasePool(0, pool);
  TORCH_CHECK(!is_too_much(254 * kMiB) && allocator.getDeviceStats(0).num_ooms == 3);

  // A pool that is made under a tag borrows its segments, which count once and can sleep.
  allocator.emptyCache();
  restow_set_tag("pool");
  const c10::MempoolId_t borrower{0, 2};
  allocator.beginAllocateToPool(0, borrower, [](cudaStream_t) { return true; });
  in_pool = allocator.allocate(20 * kMiB);
  TORCH_CHECK(in_pool.get() != last_plain && is_too_much(240 * kMiB));
  allocator.endAllocateToPool(0, borrower);
  restow_set_tag(nullptr);
  TORCH_CHECK(allocated(0).current == 22 * kMiB && reserved().current == 22 * kMiB);
  size_t listed = 0;
  for (const auto &segment : allocator.snapshot().segments) {
    listed += segment.total_size;
  }
  *static_cast<char *>(in_pool.get()) = 9;
  TORCH_CHECK(listed == 22 * kMiB && restow_sleep(0, "pool", false) == 0);
  TORCH_CHECK(reserved().current == 2 * kMiB && restow_wake(0, "pool") == 0);
  TORCH_CHECK(*static_cast<char *>(in_pool.get()) == 9);
  in_pool.clear();

  // A new tensor in a pool that sleeps is awake.
  TORCH_CHECK(restow_sleep(0, "pool", true) == 0 && reserved().current == 2 * kMiB);
  allocator.beginAllocateToPool(0, borrower, [](cudaStream_t) { return true; });
  allocator.allocate(20 * kMiB).clear();
  allocator.endAllocateToPool(0, borrower);
  TORCH_CHECK(reserved().current == 22 * kMiB);
  allocator.releasePool(0, borrower);
  allocator.releasePool(0, borrower);
  allocator.emptyCache();
  TORCH_CHECK(allocated(0).current == 2 * kMiB && reserved().current == 2 * kMiB);

  // A workspace gets no tag, and the tensors after it do.
  restow_set_tag("model");
  c10::DataPtr workspace = at::cuda::getCUDABlasLtWorkspace();
  c10::DataPtr weight = allocator.allocate(16 * kMiB);
  restow_set_tag(nullptr);
  TORCH_CHECK(restow_sleep(0, "model", false) == 0 && reserved().current == 6 * kMiB);
  workspace.clear();
  weight.clear();

  // Several devices.
  current_device = 2;
  c10::DataPtr far = allocator.allocate(4 * kMiB);
  TORCH_CHECK(far.device().index() == 2 && allocated(2).current == 4 * kMiB);
  allocator.enablePeerAccess(2, 0);
  allocator.recordStream(kept, c10::cuda::getDefaultCUDAStream(2));
  kept.clear();
  TORCH_CHECK(allocated(0).current == 0 && allocated(2).current == 4 * kMiB);
  current_device = 1;
  TORCH_CHECK(throws<c10::Error>("no virtual memory", [&] { allocator.allocate(1); }));
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
