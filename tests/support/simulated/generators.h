// Each device has a random generator of its own, with a CPU generator inside.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace sim {

struct Generator : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kType, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  at::Generator host = at::detail::createCPUGenerator();

  // The same seed gives other numbers than on the CPU, as on a real device.
  void set_current_seed(uint64_t seed) override { host.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~host.current_seed(); }
  uint64_t seed() override { return ~host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator(c10::DeviceIndex index) {
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int each = 0; each < kDeviceCount; each++) all->push_back(at::make_generator<Generator>(each));
    return all;
  }();
  return generators[index < 0 ? current_device : index];
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kType, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->host;
}

}  // namespace sim
