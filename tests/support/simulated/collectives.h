// A torch.distributed backend that behaves as NCCL does, and moves the bytes with gloo.
//
// It takes only tensors on the device, and a collective returns at once. One whose peer never comes blocks
// its stream until the backend is aborted. The stream then goes on, with wrong values and no error.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <thread>

#include "memory.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

struct Communicator {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> is_aborted{false};
  std::atomic<bool> has_timed_out{false};

  void set(std::atomic<bool>& flag) {
    std::lock_guard lock(mutex);
    flag = true;
    changed.notify_all();
  }
};

struct Collective : Task {
  std::shared_ptr<Communicator> communicator;
  std::atomic<bool> has_succeeded{false};

  bool is_ready() override { return has_succeeded || communicator->is_aborted; }
  void finish() override {
    std::unique_lock lock(communicator->mutex);
    communicator->changed.wait(lock, [&] { return is_ready(); });
  }

  // Runs on a thread of its own.
  void follow(const WorkPointer& transfer) {
    try {
      transfer->wait();
      communicator->set(has_succeeded);
    } catch (const std::exception& error) {
      if (strstr(error.what(), "Timed out") && !communicator->is_aborted) {  // as torch's watchdog would
        communicator->set(communicator->has_timed_out);
        communicator->set(communicator->is_aborted);
      }
    }
  }
};

struct Work : c10d::Work {
  std::shared_ptr<Collective> collective;
  Tensors outputs;  // none for a barrier
  at::Device device{kType};

  bool isCompleted() override { return collective->is_ready(); }
  Tensors result() override { return outputs; }
  // This makes the current stream wait. Only a barrier makes the host wait too.
  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    auto tasks = update_queue(current_stream(device), {collective});
    if (outputs.empty()) wait_for(tasks);
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }
};

// Turns an argument of a collective into one for gloo.
template <typename Other>
Other for_gloo(const Other& other) {
  return other;
}

at::Tensor for_gloo(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(is_on_device(tensor), "Tensors must be on the sim device");
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  before_operator(tensor.device());
  return host_view(tensor);
}

template <typename Item>
std::vector<Item> for_gloo(const std::vector<Item>& items) {
  std::vector<Item> converted;
  for (auto& item : items) converted.push_back(for_gloo(item));
  return converted;
}

struct Backend : c10d::Backend {
  using Base = c10d::Backend;
  explicit Backend(c10::intrusive_ptr<Base> gloo) : Base(gloo->getRank(), gloo->getSize()), gloo(gloo) {}

  c10::intrusive_ptr<Base> gloo;
  std::shared_ptr<Communicator> communicator = std::make_shared<Communicator>();

  template <typename Method, typename... Arguments>
  WorkPointer start(Method method, const Tensors& outputs, const Arguments&... arguments) {
    TORCH_CHECK_WITH(DistBackendError, !communicator->is_aborted, "The sim communicator was aborted.");
    auto converted = std::make_tuple(for_gloo(arguments)...);
    auto transfer = std::apply([&](auto&... each) { return ((*gloo).*method)(each...); }, converted);
    auto work = c10::make_intrusive<Work>();
    work->outputs = outputs;
    if (!outputs.empty()) work->device = outputs[0].device();
    work->collective = std::make_shared<Collective>();
    work->collective->communicator = communicator;
    std::thread([collective = work->collective, transfer] { collective->follow(transfer); }).detach();
    return work;
  }

  const std::string getBackendName() const override { return "simccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo->getSequenceNumberForGroup(); }
  void abort() override { communicator->set(communicator->is_aborted); }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    before_operator(at::Device(kType));
    return start(&Base::barrier, {}, options);
  }
  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(&Base::broadcast, tensors, tensors, options);
  }
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(&Base::allreduce, tensors, tensors, options);
  }
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start(&Base::reduce, tensors, tensors, options);
  }
  WorkPointer allgather(std::vector<Tensors>& to, Tensors& from, const c10d::AllgatherOptions& options) override {
    return start(&Base::allgather, to[0], to, from, options);
  }
  WorkPointer _allgather_base(at::Tensor& to, at::Tensor& from, const c10d::AllgatherOptions& options) override {
    return start(&Base::_allgather_base, {to}, to.view(-1), from.view(-1), options);
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                              const c10d::AllgatherOptions& options) override {
    return start(&Base::allgather_into_tensor_coalesced, to, to, from, options);
  }
  WorkPointer gather(std::vector<Tensors>& to, Tensors& from, const c10d::GatherOptions& options) override {
    return start(&Base::gather, from, to, from, options);
  }
  WorkPointer scatter(Tensors& to, std::vector<Tensors>& from, const c10d::ScatterOptions& options) override {
    return start(&Base::scatter, to, to, from, options);
  }
  WorkPointer _reduce_scatter_base(at::Tensor& to, at::Tensor& from,
                                   const c10d::ReduceScatterOptions& options) override {
    return start(&Base::_reduce_scatter_base, {to}, to, from, options);
  }
  WorkPointer reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                              const c10d::ReduceScatterOptions& options) override {
    return start(&Base::reduce_scatter_tensor_coalesced, to, to, from, options);
  }
  WorkPointer alltoall_base(at::Tensor& to, at::Tensor& from, std::vector<int64_t>& to_sizes,
                            std::vector<int64_t>& from_sizes, const c10d::AllToAllOptions& options) override {
    return start(&Base::alltoall_base, {to}, to, from, to_sizes, from_sizes, options);
  }
  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return start(&Base::send, tensors, tensors, peer, tag);
  }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return start(&Base::recv, tensors, tensors, peer, tag);
  }
};

}  // namespace sim
