// Two PrivateUse1 devices backed by host memory: an allocator with a limit, streams and events.
// Work runs at once, but each stream keeps a vector clock, so that unordered accesses can be found.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

namespace {
using namespace c10;

constexpr auto SIM = DeviceType::PrivateUse1;
constexpr int STREAMS = 8;

// For each stream, how many of its accesses are known to have finished.
using Clock = std::array<int64_t, STREAMS>;

struct Block {
  int64_t size;
  Clock written{}, read{};
};

std::recursive_mutex state_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
std::map<const void*, Block> blocks;
int64_t used = 0, peak = 0, limit = INT64_MAX, streams_made = 0;
bool has_float64 = true;
Clock clocks[STREAMS]{}, host_clock{};
thread_local DeviceIndex current_device = 0;
thread_local StreamId current_stream = 0;

void merge(Clock& into, const Clock& from) {
  for (int i = 0; i < STREAMS; i++) into[i] = std::max(into[i], from[i]);
}

// The host waits for one stream, or with a negative id for all.
void synchronize(int64_t id) {
  Lock lock(state_mutex);
  for (int i = 0; i < STREAMS; i++)
    if (id < 0 || id == i) merge(host_clock, clocks[i]);
}

void release(void* memory) {
  Lock lock(state_mutex);
  used -= blocks[memory].size;
  blocks.erase(memory);
  free(memory);
}

struct SimAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    Lock lock(state_mutex);
    TORCH_CHECK_WITH(
        OutOfMemoryError, used + (int64_t)bytes <= limit, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    void* memory = aligned_alloc(64, bytes / 64 * 64 + 64);
    blocks[memory] = {(int64_t)bytes};
    peak = std::max(peak, used += bytes);
    return {memory, memory, release, Device(SIM, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

struct Guard : impl::DeviceGuardImplInterface {
  static Stream on(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(SIM, device.has_index() ? device.index() : current_device), id);
  }
  DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(SIM, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override { return on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return on(device, STREAMS - 1); }
  Stream getNewStream(Device device, int) const override {
    Lock lock(state_mutex);
    return on(device, 1 + streams_made++ % (STREAMS - 2));
  }
  Stream exchangeStream(Stream next) const override {
    return on(next.device(), std::exchange(current_stream, next.id()));
  }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream.id()); }
  void synchronizeDevice(const DeviceIndex) const override { synchronize(-1); }

  // An event is a copy of its stream's clock.
  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    Lock lock(state_mutex);
    if (!*event) *event = new Clock;
    *(Clock*)*event = clocks[stream.id()];
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(state_mutex);
    if (event) merge(clocks[stream.id()], *(Clock*)event);
  }
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete (Clock*)event; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    auto fresh = allocator.allocate(bytes);
    if (storage.data()) memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
  }
};
bool registered = (SetAllocator(SIM, &allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

struct DeviceScope {
  DeviceIndex previous = current_device;
  DeviceScope(std::optional<Device> device) {
    if (device && device->has_index()) current_device = device->index();
  }
  ~DeviceScope() { current_device = previous; }
};

ScalarType checked(std::optional<ScalarType> dtype) {
  TORCH_CHECK_TYPE(has_float64 || dtype != kDouble, "This device has no float64.");
  return dtype_or_default(dtype);
}

const DispatchKeySet KEYS(DispatchKey::PrivateUse1);

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceScope scope(device);
  return at::detail::empty_generic(size, &allocator, KEYS, checked(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  DeviceScope scope(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, checked(dtype));
}

// The same memory as a CPU tensor. Only a write ends the sharing of a lazily cloned tensor.
at::Tensor alias(const at::Tensor& tensor, bool write) {
  void* memory = write ? tensor.data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  return at::from_blob(memory, tensor.sizes(), tensor.strides(), at::TensorOptions().dtype(tensor.dtype()));
}

// Notes an access. Returns a stream whose earlier access conflicts with it and is not ordered before it, or -1.
int64_t touch(const at::Tensor& tensor, bool write) {
  Lock lock(state_mutex);
  auto found = blocks.find(tensor.storage().data());
  if (found == blocks.end()) return -1;
  Block& block = found->second;
  Clock& now = clocks[current_stream];
  merge(now, host_clock);
  now[current_stream]++;
  int64_t other = -1;
  for (int i = 0; i < STREAMS; i++)
    if (block.written[i] > now[i] || (write && block.read[i] > now[i])) other = i;
  (write ? block.written : block.read)[current_stream] = now[current_stream];
  return other;
}

TORCH_LIBRARY(sim, m) {
  m.def("alias", alias);
  m.def("touch", touch);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
}
}  // namespace

extern "C" {
int64_t sim_used() { return used; }
int64_t sim_peak() { return peak; }
int64_t sim_capacity() { return limit; }
int64_t sim_take_peak() { return std::exchange(peak, used); }
void sim_limit(int64_t bytes) { limit = bytes; }
void sim_float64(int64_t allowed) { has_float64 = allowed; }
int64_t sim_stream() { return current_stream; }
void sim_set_stream(int64_t id) { current_stream = id; }
void sim_sync(int64_t id) { synchronize(id); }
void sim_wait(int64_t waiter, int64_t other) {
  Lock lock(state_mutex);
  merge(clocks[waiter], clocks[other]);
}
}
