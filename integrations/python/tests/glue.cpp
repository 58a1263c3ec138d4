// The glue within PyTorch's real core libraries, on the stand-in driver. Its devices 0 and 2 have
// virtual memory. The CUDA runtime cannot start on it, so the few calls that are needed are here.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

namespace {

constexpr size_t kMiB = size_t{1024} * 1024;
constexpr size_t kTotal = 2048 * kMiB;
int current_device = 0;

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

extern "C" {

const char *restow_torch_install(uint64_t budget, uint64_t overflow, const char *journal);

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
  return *pointer = std::aligned_alloc(kMiB, size), cudaSuccess;
}
cudaError_t cudaFree(void *pointer) { return std::free(pointer), cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int /*peer*/, unsigned /*flags*/) { return cudaSuccess; }

}  // extern "C"

int main() try {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  TORCH_CHECK(restow_torch_install(UINT64_MAX, 0, "") == nullptr);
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

  // Several devices.
  current_device = 2;
  c10::DataPtr far = allocator.allocate(4 * kMiB);
  TORCH_CHECK(far.device().index() == 2 && allocated(2).current == 4 * kMiB);
  allocator.enablePeerAccess(2, 0);
  allocator.recordStream(kept, c10::cuda::getDefaultCUDAStream(2));
  TORCH_CHECK(throws<c10::Error>("restow: ", [&] { allocator.shareIpcHandle(kept.get()); }));
  kept.clear();
  TORCH_CHECK(allocated(0).current == 0 && allocated(2).current == 4 * kMiB);
  current_device = 1;
  TORCH_CHECK(throws<c10::Error>("no virtual memory", [&] { allocator.allocate(1); }));
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
