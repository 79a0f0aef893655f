// A simulated accelerator for torch's PrivateUse1 slot. docs/testing.md says what it does and does not model.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/csrc/utils/pybind.h>

#include "collectives.h"
#include "operators.h"

namespace sim {

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return touched_devices & (1 << index); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.holds(address); }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  c10::SetAllocator(kType, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  module.attr("DEVICE_COUNT") = kDeviceCount;
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("go_back_to_device", [](int index) { current_device = index; });
  module.def("is_touched", [](int index) { return bool(touched_devices & (1 << index)); });
  module.def("waits", [] { return waits; });
  module.def("set_memory_limit", [](int64_t bytes) { memory.limit = bytes; });
  module.def("memory_limit", [] { return memory.limit; });
  module.def("fail", [] { has_fatal_error = true; });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>>())
      .def("has_timed_out", [](Backend& backend) { return bool(backend.communicator->has_timed_out); });
}

}  // namespace sim
