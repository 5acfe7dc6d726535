// Seeded random cases: normal values, pages in random order, and poison in everything unused.
#pragma once

#include <random>

#include "src/harness/case.hpp"

namespace mla::harness {

enum class Layout {
  kPacked,      // all strides left at their defaults
  kPadded,      // gaps on every axis, as slices of larger tensors have
  kHeadMajor,   // heads outside tokens, in queries, results and pages
  kMisaligned,  // odd strides, and pointers off the 16-byte grid
};

struct Shape {
  std::vector<int> kv_lens;
  std::vector<int> q_lens = {};  // if given, the call is ragged
  int q_len = 1;
  int heads = 16;
  int kv_heads = 1;
  int d_qk = 576;
  int d_v = 512;
  int d_rope = 0;
  int page_size = 64;
  mla_format format = MLA_FORMAT_BF16;
  bool causal = false;
  bool split_q = false;
  bool split_cache = false;
  bool csr = false;
  Layout layout = Layout::kPacked;
  int room = 0;                // tokens by which each request may grow
  double logit_deviation = 2;  // a flat softmax hides faults
};

// Values depend on the lengths, heads and widths alone, not on the layout or the page size.
class RandomCase : public HostCase {
 public:
  explicit RandomCase(const Shape& shape);

  struct ByteRange {
    size_t offset;
    size_t size;
  };

  // Adds a token to a request, and a page if it needs one. Returns where KV head 0's row went in
  // Array::kCache.
  ByteRange append(int request);

  void draw_queries();

  // A row of Array::kCache or Array::kQ.
  std::span<uint16_t> key(int request, int position, int kv_head = 0);
  std::span<uint16_t> query(int request, int token, int head);

  // The entry for a request's `index`th page.
  int32_t& page_entry(int request, int index);

 private:
  // A [outer, tokens, heads, width] array with explicit strides.
  struct Placement {
    Array array{};
    int width = 0;
    std::array<int64_t, 3> strides{};
  };

  template <class T, class Strides>
  Placement place(Array array, int64_t outer, int tokens, int heads, int width, Strides& declared);
  std::span<uint16_t> row(const Placement& placement, int outer, int token, int head);
  void draw_row(const Placement& latent, const Placement& rope, int outer, int token, int head);
  void place_queries();
  void place_cache();

  Shape shape_;
  std::mt19937_64 random_{1};
  std::vector<int32_t> free_pages_;
  std::vector<int64_t> table_rows_;
  Placement q_, q_rope_, keys_, key_ropes_;
};

}  // namespace mla::harness
