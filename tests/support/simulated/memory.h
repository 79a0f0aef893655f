// The devices' memory, which is really the host's, and pinned memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "streams.h"

namespace sim {

// Unfinished work shares the bytes, so that they outlive a storage that is freed or resized.
using Bytes = std::shared_ptr<void>;

Bytes new_bytes(size_t size) {
  Bytes bytes(size ? aligned_alloc(64, (size + 63) / 64 * 64) : nullptr, free);
  if (size) memset(bytes.get(), 0xFF, size);  // reads as NaN until it is written
  return bytes;
}

struct Block {
  Bytes bytes;
  size_t size;
  c10::DeviceIndex device;
};

struct DeviceMemory : c10::DeviceAllocator {
  std::mutex mutex;
  c10::CachingAllocator::Stat used[kDeviceCount];
  int64_t limit = int64_t(4) << 30;  // for each device

  c10::DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return touched_devices; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex index) override { used[index].reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex index) override { used[index].reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    touch(index);
    return {limit - used[index].current, limit};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = used[index];
    return stats;
  }
};
auto& memory = *new DeviceMemory;

void free_block(void* pointer) {
  std::unique_ptr<Block> block(static_cast<Block*>(pointer));
  std::lock_guard lock(memory.mutex);
  memory.used[block->device].decrease(block->size);
}

c10::DataPtr DeviceMemory::allocate(size_t size) {
  touch(current_device);
  {
    std::lock_guard lock(mutex);
    auto& own = used[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, own.current + int64_t(size) <= limit, "sim out of memory. Tried to allocate ",
                     size, " bytes on device ", int(current_device), ", which has ", limit - own.current, " free.");
    own.increase(size);
  }
  auto* block = new Block{new_bytes(size), size, current_device};
  return {block->bytes.get(), block, free_block, c10::Device(kType, current_device)};
}

struct PinnedMemory : c10::Allocator {
  std::mutex mutex;
  std::map<const void*, Block> blocks;  // by their first address

  c10::DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) return false;
    auto& [start, block] = *std::prev(next);
    return address < static_cast<const char*>(start) + block.size;
  }
};
auto& pinned_memory = *new PinnedMemory;

void free_pinned(void* address) {
  std::lock_guard lock(pinned_memory.mutex);
  pinned_memory.blocks.erase(address);
}

c10::DataPtr PinnedMemory::allocate(size_t size) {
  if (!touched_devices) touch(current_device);  // any context will do
  auto bytes = new_bytes(size);
  std::lock_guard lock(mutex);
  if (size) blocks[bytes.get()] = {bytes, size, -1};
  return {bytes.get(), bytes.get(), free_pinned, c10::kCPU};
}

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto data = memory.allocate(size);
  if (size && storage.nbytes()) {
    before_operator(storage.device());
    memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kType;
}

// Returns a CPU tensor over the same bytes.
at::Tensor host_view(const at::Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  const auto& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || storage.nbytes(), "sim error: illegal memory access to a freed storage");
  auto* block = storage.data_ptr().cast_context<Block>(free_block);
  c10::DataPtr data(storage.mutable_data(), new Bytes(block ? block->bytes : nullptr),
                    [](void* bytes) { delete static_cast<Bytes*>(bytes); }, c10::kCPU);
  c10::Storage shared(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(shared), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace sim
