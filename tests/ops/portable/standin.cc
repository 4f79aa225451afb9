// A Paddle plug-in device, attached as Gaudi is, with memory and copies of its own and no kernels.
// It has two modules, and another process holds module 0.

#include <cstdlib>
#include <cstring>

#include "paddle/common/exception.h"
#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kMemory = size_t{1} << 30;

template <typename... Arguments>
C_Status succeed(Arguments...) {
  return C_SUCCESS;
}

C_Status acquire(C_Device module) {
  PD_CHECK(module->id == 1, "module ", module->id, " is busy");
  return C_SUCCESS;
}

C_Status allocate(C_Device, void** pointer, size_t size) {
  *pointer = size > kMemory ? nullptr : std::malloc(size);
  PD_CHECK(*pointer != nullptr, "[RUNTIME] synDeviceMalloc() failed = 4");  // as Gaudi reports it
  std::memset(*pointer, 0xFF, size);                                        // NaN in every float type
  return C_SUCCESS;
}

C_Status release(C_Device, void* pointer, size_t) {
  std::free(pointer);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t size) {
  std::memcpy(to, from, size);
  return C_SUCCESS;
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static char type[] = "intel_hpu", version[] = "stand-in";
  params->device_type = type;
  params->sub_device_type = version;
  C_DeviceInterface& device = *params->interface;
  device.initialize = device.finalize = succeed;
  device.init_device = device.set_device = acquire;
  device.deinit_device = device.synchronize_device = succeed;
  device.get_device = [](C_Device current) { return current->id = 1, C_SUCCESS; };
  device.get_device_count = [](size_t* count) { return *count = 2, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return ids[0] = 0, ids[1] = 1, C_SUCCESS; };
  device.create_stream = succeed;
  device.destroy_stream = device.synchronize_stream = succeed;
  device.create_event = succeed;
  device.destroy_event = device.synchronize_event = succeed;
  device.record_event = device.stream_wait_event = succeed;
  device.device_memory_allocate = device.host_memory_allocate = allocate;
  device.device_memory_deallocate = device.host_memory_deallocate = release;
  device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = copy;
  device.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 512, C_SUCCESS; };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = kMemory, C_SUCCESS;
  };
}
