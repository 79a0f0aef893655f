// Devices, streams and events, which behave as CUDA's do.
//
// Operators run at once, on the thread that calls them. A stream holds only the work that may be
// unfinished when its call returns: non-blocking copies, and collectives.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = 4;

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDeviceCount];
thread_local int64_t waits = 0;  // how often this thread has waited for a device
std::atomic<int> touched_devices{0};  // one bit for each device
std::atomic<bool> has_fatal_error{false};

c10::DeviceIndex index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDeviceCount, "invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

// Call this wherever CUDA would open a context. The tests read the file.
void touch(c10::DeviceIndex index) {
  bool is_first = !(touched_devices.fetch_or(1 << index) & (1 << index));
  const char* path = getenv("SIM_TOUCH_LOG");
  if (is_first && path) {
    std::ofstream(path, std::ios::app) << c10::str(getpid(), " ", int(index), "\n");
  }
}

void check_health() {
  TORCH_CHECK(!has_fatal_error, "sim error: device-side assert triggered");
}

// One piece of unfinished work.
struct Task {
  virtual ~Task() = default;
  // Returns when the work is done. It may be called again, and from any thread.
  virtual void finish() = 0;
  // Whether `finish` would return at once.
  virtual bool is_ready() { return true; }
  // A copy to the host is delivered only when the host waits, so later operators leave it alone.
  virtual bool writes_to_host() { return false; }
  std::atomic<bool> is_finished{false};
};
using Tasks = std::vector<std::shared_ptr<Task>>;

std::mutex queues_mutex;
// Never freed, because its tensors must not outlive torch at exit.
auto& queues = *new std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Tasks>;

c10::Stream stream_of(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, index_of(device)), id);
}

c10::Stream current_stream(c10::Device device) {
  return stream_of(device, current_streams[index_of(device)]);
}

// Adds `added` to a stream, and returns all the unfinished work that it then holds.
Tasks update_queue(const c10::Stream& stream, const Tasks& added = {}) {
  Tasks finished;  // freed after the lock is released
  std::lock_guard lock(queues_mutex);
  Tasks unfinished;
  auto& queue = queues[{stream.device_index(), stream.id()}];
  queue.insert(queue.end(), added.begin(), added.end());
  for (auto& task : queue) {
    bool is_listed = std::find(unfinished.begin(), unfinished.end(), task) != unfinished.end();
    (task->is_finished || is_listed ? finished : unfinished).push_back(task);
  }
  return queue = unfinished;
}

void finish(const std::shared_ptr<Task>& task) {
  task->finish();
  task->is_finished = true;
}

// An operator runs after the earlier work on its stream. That is no wait: a real device would queue it.
void before_operator(c10::Device device) {
  check_health();
  touch(index_of(device));
  for (auto& task : update_queue(current_stream(device))) {
    if (!task->writes_to_host()) finish(task);
  }
}

void wait_for(const Tasks& tasks) {
  check_health();
  waits++;
  for (auto& task : tasks) finish(task);
}

// A host that has seen a query succeed may read the results, so that delivers them too.
bool query(const Tasks& tasks) {
  for (auto& task : tasks) {
    if (!task->is_ready()) return false;
  }
  for (auto& task : tasks) finish(task);
  return true;
}

struct Event {
  Tasks before;
  std::chrono::steady_clock::time_point time;
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return {kType, current_device}; }

  void setDevice(c10::Device device) const override {
    if (index_of(device) != current_device) touch(index_of(device));
    current_device = index_of(device);
  }
  // A guard goes back with this, which opens no context.
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = index_of(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  // The id of a stream is odd if its priority is high.
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    static std::atomic<c10::StreamId> count{0};
    touch(index_of(device));
    return stream_of(device, 2 * ++count + (priority < 0));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_high_priority) const override {
    return getNewStream(device, is_high_priority ? -1 : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto previous = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override { return query(update_queue(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override {
    touch(stream.device_index());
    wait_for(update_queue(stream));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    touch(index);
    Tasks all;
    {
      std::lock_guard lock(queues_mutex);
      for (auto& [key, tasks] : queues) {
        if (key.first == index) all.insert(all.end(), tasks.begin(), tasks.end());
      }
    }
    wait_for(all);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "The event is on another device than the stream.");
    check_health();
    touch(stream.device_index());
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {update_queue(stream), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) update_queue(stream, static_cast<Event*>(event)->before);
  }
  // As in CUDA, these two have no device guard, so they touch the calling thread's current device.
  bool queryEvent(void* event) const override {
    if (event) touch(current_device);
    return !event || query(static_cast<Event*>(event)->before);
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    touch(current_device);
    wait_for(Tasks(static_cast<Event*>(event)->before));
  }
  double elapsedTime(void* first, void* last, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(last)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace sim
