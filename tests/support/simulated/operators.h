// Creating, viewing and copying tensors. Every other operator runs its CPU kernel on the same bytes.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "generators.h"
#include "memory.h"

namespace sim {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, c10::dtype_or_default(dtype));
}

// Without strides, the tensor becomes contiguous. Its storage grows if it has to.
void set_shape(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, int64_t offset) {
  auto* inner = tensor.unsafeGetTensorImpl();
  if (stride.empty()) {
    inner->set_sizes_contiguous(size);
    inner->set_storage_offset(offset);
  } else {
    inner->set_sizes_and_strides(size, stride, offset);
  }
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(), offset);
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) set_shape(tensor, size, {}, tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_view(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(tensor.device() == storage.device(), "Attempted to set the storage of a tensor on ", tensor.device(),
              " to a storage on ", storage.device());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  set_shape(tensor, size, stride, offset);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  return set_view(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.element_size())}, {});
}

struct Copy : Task {
  Copy(Tensor from, Tensor to, bool to_host) : from(from), to(to), to_host(to_host) {}
  void finish() override {
    std::call_once(once, [&] {
      c10::InferenceMode no_autograd;
      to.copy_(from);
    });
  }
  bool writes_to_host() override { return to_host; }

  Tensor from, to;
  bool to_host;
  std::once_flag once;
};

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  for (auto& each : {from, to}) {
    if (is_on_device(each)) before_operator(each.device());
  }
  auto stream = current_stream(is_on_device(to) ? to.device() : from.device());
  if (non_blocking && to.is_cpu()) {
    // It delivers what the source holds now, as a stream's order ensures.
    update_queue(stream, {std::make_shared<Copy>(host_view(from).clone(), to.tensor_data(), true)});
  } else if (non_blocking && from.is_cpu() && pinned_memory.holds(from.data_ptr())) {
    update_queue(stream, {std::make_shared<Copy>(from.tensor_data(), host_view(to), false)});
  } else {
    if (!non_blocking && (from.is_cpu() || to.is_cpu())) wait_for(update_queue(stream));
    host_view(to).copy_(host_view(from));
  }
  return to;
}

// Applies `change` to a value, or to each item of a list.
c10::IValue map_items(const c10::IValue& value, const std::function<c10::IValue(const c10::IValue&)>& change) {
  if (!value.isList()) return change(value);
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, change(list.get(index)));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  optional<at::Device> device;
  std::vector<std::pair<Tensor, Tensor>> views;  // each tensor on the device, and its view on the host
  bool has_cpu_tensor = false;
  auto to_host = [&](const c10::IValue& value) -> c10::IValue {
    if (value.isGenerator()) return host_generator(value.toGenerator());
    if (!value.isTensor()) return value;
    const auto& tensor = value.toTensor();
    if (!is_on_device(tensor)) {
      has_cpu_tensor |= tensor.defined() && tensor.dim();  // a scalar may be on the CPU
      return value;
    }
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", schema.name());
    device = tensor.device();
    return views.emplace_back(tensor, host_view(tensor)).second;
  };
  for (size_t index = first; index < stack->size(); index++) (*stack)[index] = map_items((*stack)[index], to_host);
  TORCH_CHECK_NOT_IMPLEMENTED(device, schema.name(), " has no kernel for the simulated device");
  const bool is_indexing = schema.name() == "aten::index" || schema.name() == "aten::_index_put_impl_";
  TORCH_CHECK(!has_cpu_tensor || is_indexing, "Expected all tensors to be on the same device, but found ", *device,
              " and cpu in ", schema.name());
  if (auto place = schema.argumentIndexWithName("generator"); place && (*stack)[first + *place].isNone()) {
    (*stack)[first + *place] = host_generator(default_generator(device->index()));
  }

  // The host has to wait for a result that is no tensor, or whose shape depends on the values.
  before_operator(*device);
  bool has_dynamic_shape = op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing;  // a mask has had its wait
  if (has_dynamic_shape || op.hasTag(at::Tag::data_dependent_output)) wait_for(update_queue(current_stream(*device)));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [tensor, view] : views) {
    if (tensor.sizes() != view.sizes() || tensor.storage().data() != view.storage().data()) {  // a resized `out`
      set_shape(tensor, view.sizes(), view.strides(), view.storage_offset());
      host_view(tensor).copy_(view);
    }
  }
  auto to_device = [&](const c10::IValue& value) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const auto& result = value.toTensor();
    for (auto& [tensor, view] : views) {
      if (view.is_same(result)) return tensor;
    }
    auto tensor = at::empty_like(result, result.options().device(*device));
    host_view(tensor).copy_(result);
    return tensor;
  };
  for (size_t index = first; index < stack->size(); index++) (*stack)[index] = map_items((*stack)[index], to_device);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("record_stream", [](Tensor&, at::Stream) {});

  // These kernels of torch's own do not depend on the device.
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("native_dropout", at::native::native_dropout_cpu);

  // `parameter.data = ...` may then move a parameter between the CPU and the device, as it may with CUDA.
  library.impl("_has_compatible_shallow_copy_type",
               [](const Tensor& to, const Tensor& from) { return to.layout() == from.layout(); });

  // The generic kernels of these would not reach the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace sim

namespace at::autocast {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
  KERNEL_PRIVATEUSEONE(cross_entropy_loss, fp32)
}

}  // namespace at::autocast
