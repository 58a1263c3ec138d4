// Keeps cuBLAS's workspaces out of the program's tags.
//
// PyTorch allocates a stream's workspace during its first matrix product, and then uses it for every
// model. If it slept with that first model's tag, a product of tensors that are awake would fault.
#ifndef RESTOW_WORKSPACES_H
#define RESTOW_WORKSPACES_H

#include <dlfcn.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "restow.h"

namespace restow {

// Only the call stack tells a request for a workspace from one for a tensor.
inline bool is_making_a_workspace() {
  static const auto makers = [] {
    void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    const auto at = [&](const char *name) { return std::bit_cast<uintptr_t>(dlsym(library, name)); };
    return std::array{
        at("_ZN2at4cuda24getCurrentCUDABlasHandleEv"), at("_ZN2at4cuda24getCurrentCUDABlasHandleEb"),
        at("_ZN2at4cuda22getCUDABlasLtWorkspaceEv"), at("_ZN2at4cuda22getCUDABlasLtWorkspaceEm"),
        at("_ZN2at4cuda25allocateCUDABlasWorkspaceEm")};
  }();
  struct Search {
    int frames_left = 8;
    bool has_found = false;
  } search;
  const auto visit = [](_Unwind_Context *frame, void *state) {
    auto &search = *static_cast<Search *>(state);
    const uintptr_t function = _Unwind_GetRegionStart(frame);
    search.has_found = function != 0 && std::ranges::count(makers, function) > 0;
    return search.has_found || --search.frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  _Unwind_Backtrace(visit, &search);
  return search.has_found;
}

// Takes this thread's tag away while it lives, if the request under way is for a workspace.
class UntaggedWorkspace {
 public:
  explicit UntaggedWorkspace(size_t size) {
    if (size >= kSmallestWorkspace && restow_get_tag() != nullptr && is_making_a_workspace()) {
      tag_ = restow_get_tag();
      restow_set_tag(nullptr);
    }
  }
  UntaggedWorkspace(const UntaggedWorkspace &) = delete;
  UntaggedWorkspace &operator=(const UntaggedWorkspace &) = delete;
  ~UntaggedWorkspace() {
    if (tag_ != nullptr) {
      restow_set_tag(tag_);
    }
  }

 private:
  // That of `CUBLAS_WORKSPACE_CONFIG=:16:8`. Smaller requests are spared the look at the stack.
  static constexpr size_t kSmallestWorkspace = size_t{128} * 1024;
  const char *tag_ = nullptr;
};

}  // namespace restow

#endif
