// Listing each token's window on the CPU.
#include "kernels/ops/for_each_row.hpp"
#include "kernels/ops/window/window.hpp"

void mla::cpu::list_window(const WindowLists& lists, Device& device, void* /*stream*/) {
  for_each_row(device, lists.queries.tokens, lists.size, lists);
}
