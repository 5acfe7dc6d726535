// The ggml back end: one accelerator device, which works on the CPU's own buffers. ggml's scheduler
// gives it the attention nodes that it accepts, and leaves all others to the CPU back end.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <exception>
#include <string_view>

#include "src/integrations/ggml/attention.hpp"
#include "src/integrations/ggml/threads.hpp"

namespace mla::ggml {
namespace {

constexpr const char* kName = "MLA";
constexpr const char* kDescription = "libmla's attention on the CPU";

// These nodes compute nothing, and every back end must take them.
bool is_layout(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_RESHAPE || node.op == GGML_OP_VIEW ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

struct Backend {
  ggml_backend handle{};
  Threads threads;
  std::vector<std::byte> workspace;

  static Backend& of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }
};

ggml_status compute(ggml_backend_t handle, ggml_cgraph* graph) {
  Backend& backend = Backend::of(handle);
  try {
    for (int index = 0; index < ggml_graph_n_nodes(graph); ++index) {
      const ggml_tensor& node = *ggml_graph_node(graph, index);
      if (is_layout(node) || (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
      if (!accepts(node)) throw std::runtime_error("it was given a node that it does not accept");
      attend(backend.threads.context(), node, backend.workspace);
      backend.threads.check_jobs();
    }
    return GGML_STATUS_SUCCESS;
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("libmla: %s\n", error.what());
    return GGML_STATUS_FAILED;
  }
}

ggml_backend_t open_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid{0x6c, 0x69, 0x62, 0x6d, 0x6c, 0x61, 0x4e, 0x1d,
                        0x9b, 0x52, 0xe7, 0x30, 0x8a, 0xc4, 0x15, 0xf6};
  try {
    auto* backend = new Backend;
    ggml_backend& handle = backend->handle;
    handle.guid = &guid;
    handle.device = device;
    handle.context = backend;
    handle.iface.get_name = [](ggml_backend_t) { return kName; };
    handle.iface.free = [](ggml_backend_t own) { delete &Backend::of(own); };
    handle.iface.graph_compute = compute;
    return &handle;
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("libmla: %s\n", error.what());
    return nullptr;
  }
}

// ggml's interfaces gain optional members between releases, so these are set by name.
ggml_backend_device make_device(ggml_backend_reg_t registry) {
  ggml_backend_device device{};
  device.reg = registry;
  ggml_backend_device_i& calls = device.iface;
  calls.get_name = [](ggml_backend_dev_t) { return kName; };
  calls.get_description = [](ggml_backend_dev_t) { return kDescription; };
  calls.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
  calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  calls.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = kName;
    properties->description = kDescription;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  calls.init_backend = open_backend;
  calls.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
    return is_layout(*node) || accepts(*node);
  };
  return device;
}

void set_threads(ggml_backend_t handle, int count) { Backend::of(handle).threads.set_count(count); }

ggml_backend_reg make_registry() {
  ggml_backend_reg registry{};
  registry.api_version =
      GGML_BACKEND_API_VERSION;  // ggml refuses another when it loads the library
  ggml_backend_reg_i& calls = registry.iface;
  calls.get_name = [](ggml_backend_reg_t) { return kName; };
  calls.get_device_count = [](ggml_backend_reg_t) -> size_t { return 1; };
  calls.get_device = [](ggml_backend_reg_t own, size_t) {
    static ggml_backend_device device = make_device(own);
    return &device;
  };
  calls.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    return std::string_view(name) == "ggml_backend_set_n_threads"
               ? reinterpret_cast<void*>(set_threads)
               : nullptr;
  };
  return registry;
}

// Returns why the ggml that loaded the library cannot use it, or null.
const char* obstacle() {
  // ggml renumbers its operators without changing the version of its back-end interface.
  if (std::string_view(ggml_op_name(GGML_OP_FLASH_ATTN_EXT)) != "FLASH_ATTN_EXT")
    return "it was built for another ggml; build it with MLA_LLAMA_CPP set to this one's source";
  return shares_threads() ? nullptr
                          : "it runs on ggml's OpenMP threads; build llama.cpp with GGML_OPENMP=ON";
}

}  // namespace
}  // namespace mla::ggml

extern "C" MLA_API ggml_backend_reg_t ggml_backend_init() {
  if (const char* reason = mla::ggml::obstacle()) {
    GGML_LOG_ERROR("libmla cannot be used: %s\n", reason);
    return nullptr;
  }
  static ggml_backend_reg registry = mla::ggml::make_registry();
  return &registry;
}
