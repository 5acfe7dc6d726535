// ggml's FLASH_ATTN_EXT as a call of libmla, which reads the tensors where they are.
#pragma once

#include <ggml.h>
#include <mla/mla.h>

#include <cstddef>
#include <vector>

namespace mla::ggml {

// Whether libmla computes this node, and does so faster than ggml. Its tensors need no data yet.
bool accepts(const ggml_tensor& node);

// Computes a node that was accepted. The workspace grows as needed.
void attend(mla_context* context, const ggml_tensor& node, std::vector<std::byte>& workspace);

}  // namespace mla::ggml
