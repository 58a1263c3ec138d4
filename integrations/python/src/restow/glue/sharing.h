// Tensors that other processes have shared with this one.
#ifndef RESTOW_SHARING_H
#define RESTOW_SHARING_H

#include <c10/cuda/CUDAFunctions.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "device.h"
#include "restow.h"

namespace restow {

class Received {
 public:
  // Tensors that lie in the same pieces of the sender share one mapping.
  std::shared_ptr<void> open(const std::string &ticket) {
    const c10::DeviceIndex device = c10::cuda::current_device();
    const std::scoped_lock lock(mutex_);
    std::erase_if(mappings_, [](const auto &entry) { return entry.second.expired(); });
    std::weak_ptr<void> &known = mappings_[std::to_string(device) + ticket];
    std::shared_ptr<void> mapping = known.lock();
    if (!mapping) {
      void *base = nullptr;
      check(restow_open_shared(device, ticket.c_str(), &base));
      known = mapping = std::shared_ptr<void>(base, restow_close_shared);
    }
    return mapping;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<void>> mappings_;
};

}  // namespace restow

#endif
