// Entry points for memory and streams.
#include "src/api/boundary.hpp"

using namespace mla;
using namespace mla::api;

namespace {

template <class Body>
mla_status on_device(const char* function, mla_context* context, void* stream, const Body& body) {
  return guarded(function, [&] {
    Device& device = open(context).device();
    const DeviceScope scope(device, stream);
    body(device);
  });
}

}  // namespace

mla_status mla_malloc(mla_context* context, uint64_t bytes, void** pointer) {
  return on_device(__func__, context, nullptr, [&](Device& device) {
    require_pointer("pointer", pointer);
    *pointer = bytes > 0 ? device.allocate(bytes) : nullptr;
  });
}

mla_status mla_free(mla_context* context, void* pointer) {
  return on_device(__func__, context, nullptr, [&](Device& device) {
    if (pointer != nullptr) device.release(pointer);
  });
}

mla_status mla_copy(mla_context* context, void* destination, const void* source, uint64_t bytes,
                    void* stream) {
  return on_device(__func__, context, stream, [&](Device& device) {
    if (bytes == 0) return;
    device.copy(require_pointer("destination", destination), require_pointer("source", source),
                bytes, stream);
  });
}

mla_status mla_stream_create(mla_context* context, void** stream) {
  return on_device(__func__, context, nullptr, [&](Device& device) {
    require_pointer("stream", stream);
    *stream = device.create_stream();
  });
}

mla_status mla_stream_destroy(mla_context* context, void* stream) {
  return on_device(__func__, context, stream, [&](Device& device) {
    if (stream != nullptr) device.destroy_stream(stream);
  });
}

mla_status mla_synchronize(mla_context* context, void* stream) {
  return on_device(__func__, context, stream, [&](Device& device) { device.synchronize(stream); });
}
