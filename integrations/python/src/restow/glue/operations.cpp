// Tells restow the operands of each PyTorch operation, for kernels that reach them through a table of
// pointers that another kernel wrote. It is built only when overflow is asked for.

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <string_view>
#include <vector>

#include "restow.h"

namespace {

// Only operators count: a node of the backward graph may run a whole layer. `_foreach_` and fused
// operators name a whole model, but pass each launch its own pointers.
bool is_reported(std::string_view name) {
  return name.find("::") != std::string_view::npos && !name.starts_with("autograd::") &&
         !name.starts_with("aten::_foreach_") && !name.starts_with("aten::_fused_");
}

void add_storages(const c10::IValue &value, std::vector<void *> &storages) {
  if (value.isTensor()) {
    const at::Tensor &tensor = value.toTensor();
    if (tensor.defined() && tensor.is_cuda() && tensor.has_storage()) {
      storages.push_back(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
    }
  } else if (value.isList()) {
    for (const c10::IValue &item : value.toListRef()) {
      add_storages(item, storages);
    }
  }
}

std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction &call) {
  if (const std::string_view name = call.name(); is_reported(name)) {
    thread_local std::vector<void *> storages;
    storages.clear();
    for (const c10::IValue &input : call.inputs()) {
      add_storages(input, storages);
    }
    // NCCL may launch a collective later, or leave it to a network card.
    if (name.starts_with("c10d::")) {
      for (void *storage : storages) {
        restow_keep(storage);
      }
    }
    restow_begin_operation(storages.data(), storages.size());
  }
  return nullptr;
}

void end(const at::RecordFunction &call, at::ObserverContext * /*context*/) {
  if (is_reported(call.name())) {
    restow_end_operation();
  }
}

}  // namespace

// Reporting costs each operation about a microsecond, so it waits until paging may be near.
extern "C" [[gnu::visibility("default")]] void restow_torch_report_operations() {
  restow_on_pressure([] {
    at::addGlobalCallback(
        at::RecordFunctionCallback(begin, end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  });
}
