// Listing each token's window on a GPU.
#include "kernels/gpu/row_steps.hpp"
#include "kernels/ops/window/window.hpp"

namespace mla::gpu {

std::string load_window(Device& device) { return load_row_step<WindowLists>(device); }

void list_window(const WindowLists& lists, Device& device, void* stream) {
  const int items = max(lists.size, lists.second_size / lists.queries.tokens);
  for_each_row(device, stream, lists.queries.tokens, items, lists);
}

}  // namespace mla::gpu
