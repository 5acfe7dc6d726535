// One validated mla_vsa_args, and the calls to other operators that the forward and the backward
// pass both make.
#pragma once

#include <mla/vsa.h>

#include "kernels/ops/topk/topk.hpp"
#include "kernels/ops/vsa/vsa.hpp"
#include "src/api/workspace.hpp"
#include "src/core/context.hpp"

namespace mla::api {

class VideoAttention {
 public:
  // With `is_run`, the call will follow its pointers.
  VideoAttention(const Context& context, const mla_vsa_args& args, bool is_run);

  // The block-sparse attention. It has its lists once choose_blocks() has been called.
  const Problem& sparse() const { return sparse_; }

  // The call as one chunk of all its matrices.
  const Vsa& whole() const { return v_; }

  // The coarse attention takes a few matrices at a time. This calls `body` with each such chunk.
  template <class Body>
  void for_each_chunk(Body body) const {
    Vsa chunk = v_;
    for (; chunk.first_matrix < v_.matrices; chunk.first_matrix += chunk_matrices()) {
      chunk.matrices = std::min(chunk_matrices(), v_.matrices - chunk.first_matrix);
      body(chunk);
    }
  }

  int chunk_matrices() const;

  // Checks an array that is shaped as q or as k, which have `tokens`.
  Tensor read_rows(const char* field, const void* data, const mla_strides& strides, int tokens,
                   bool is_output) const;

  void place(WorkspaceArrays& arrays);

  // Queues the coarse attention and the top-k.
  void choose_blocks(void* stream);

 private:
  void read_shape();
  VsaBlocks read_blocks(const char* field, int tokens, const int32_t* sizes, int64_t stride) const;
  void read_tensors();
  Problem describe_sparse() const;
  bool has_large_blocks() const { return v_.keys.block_parts() > 1; }

  // The floats of one matrix in the arrays of a chunk.
  int64_t mean_floats(int input) const {
    return int64_t{v_.width()} * (input == Vsa::kQ ? v_.queries.count : v_.padded_keys());
  }

  const Context& context_;
  mla_vsa_args args_;
  bool is_run_ = false;
  Vsa v_;
  Topk lists_;  // of all matrices
  Problem sparse_;
};

}  // namespace mla::api
