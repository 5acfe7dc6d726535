// Seeded random cases: normal values, pages in random order, and poison in everything unused.
#pragma once

#include <random>

#include "src/harness/case.hpp"
#include "src/harness/values.hpp"

namespace mla::harness {

enum class Layout {
  kPacked,      // all strides left at their defaults
  kPadded,      // gaps on every axis, as slices of larger tensors have
  kHeadMajor,   // heads outside tokens, in queries, results and pages
  kMisaligned,  // odd strides, and pointers off the 16-byte grid
};

// A second cache has the first one's lengths and layout.
struct SecondShape {
  mla_format format = 0;  // 0 for none
  mla_encoding encoding = MLA_ENCODING_OCP;
  int page_size = 64;
  int topk = 0;
  bool positions = false;
  int ratio = 0;
};

// Where the keys are. All but the first are in no cache.
enum class Keys {
  kPaged,
  kByRequest,  // padded to the longest
  kByOffsets,
  kByStarts,  // in reverse order
};

enum class BiasValues {
  kRandom,  // a tenth of them hide their key
  kZeros,
  kBand  // each request sees another eighth of its keys, as if the rest were other sequences'
};
inline constexpr int kBiasBands = 8;

struct BiasShape {
  mla_format format = 0;  // 0 for none
  bool by_request = true;
  bool by_query = true;
  bool by_head = true;
  BiasValues values = BiasValues::kRandom;
  int multiple = 1;  // to which its length is rounded up
};

// Consecutive requests whose leading pages are the same ones.
struct Group {
  int requests;
  int length;
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): initializers name fields in this order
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

  mla_encoding encoding = MLA_ENCODING_OCP;  // of the cache, and of e4m3 queries
  mla_format out_format = 0;                 // default: a 16-bit cache's, else bf16
  bool e4m3_q = false;
  bool uneven = true;  // see Draw
  bool prefill = false;
  int topk = 0;  // if given, each query lists this many distinct keys, or all it has and then -1
  bool causal_lists = false;  // a query draws its list from the keys up to its own
  bool positions = false;
  double holes = 0;  // the share of a list that is replaced by holes of every kind
  bool list_lengths = false;
  bool sinks = false;
  bool max_logits = false;
  SecondShape second = {};

  Keys keys = Keys::kPaged;
  bool shared_rope = false;
  int lead = 0;  // unused slots or rows before request 0's keys; the others have a few more
  mla_mask mask = MLA_MASK_NONE;  // unless `causal`
  int window_left = 0;
  int window_right = 0;
  bool tree = false;
  int ranks = 0;  // if given, kv_lens are of the whole sequence, and the case has one rank's keys
  int rank = 0;
  int run = 1;
  BiasShape bias = {};
  int block_list = 0;  // if given, the distinct blocks in a list. Takes `holes` and `list_lengths`
  bool block_sizes = false;
  std::vector<Group> groups = {};
  bool declares_groups = true;
  bool invariant = false;
  bool fp8_products = false;
  bool int16_products = false;
  bool fast_backward = false;
  bool float_q = false;
  bool float_out = false;
  float softcap = 0;
  int token_room = 0;          // of ragged buffers, if that is more than their tokens
  double list_overlap = 0;     // the share of a query's list that is drawn from the query before's
  bool odd_q_strides = false;  // as Layout::kMisaligned gives, but to the queries alone

  int queries_of(size_t request) const { return q_lens.empty() ? q_len : q_lens[request]; }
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
  ByteRange append(int request) { return append(0, request); }

  void draw_queries();

  // A row of Array::kCache or Array::kQ.
  template <class T = uint16_t>
  std::span<T> key(int request, int position, int kv_head = 0) {
    const int slot = slot_of(request, position);
    return as<T>(row(pools_[0].keys, slot / cache.page_size, slot % cache.page_size, kv_head));
  }
  template <class T = uint16_t>
  std::span<T> query_row(int request, int token, int head) {
    return as<T>(token_row(q_, request, token, head));
  }

  // A query's row of Array::kIndices.
  std::span<int32_t> list(int request, int token, size_t source = 0) {
    return as<int32_t>(token_row(pools_[source].lists, request, token, 0));
  }

  // The entry for a request's `index`th page.
  int32_t& page_entry(int request, int index, size_t source = 0);
  int slot_of(int request, int position, size_t source = 0);

 private:
  // A [outer, tokens, heads, width] array, in bytes.
  struct Placement {
    Array array{};
    int64_t lead = 0;
    int width = 0;
    std::array<int64_t, 3> strides{};
  };

  // One cache and what goes with it.
  struct Pool {
    Draw draw;
    std::vector<int32_t> free_pages;
    std::vector<int64_t> table_rows;
    Placement keys, ropes, lists;
  };

  template <class T>
  static std::span<T> as(std::span<std::byte> bytes) {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  // An array of 32-bit numbers has format 0.
  Placement place(Array array, mla_format format, int64_t outer, int tokens, int heads, int width,
                  mla_strides& declared);
  Placement place_by_token(Array array, mla_format format, int heads, int width,
                           mla_strides& declared);
  std::span<std::byte> row(const Placement& placement, int outer, int token, int head);
  std::span<std::byte> token_row(const Placement& placement, int request, int token, int head);
  int q_len(int request) const { return shape_.queries_of(request); }

  void place_queries();
  void add_source(size_t source, const SecondShape& own);
  template <class Table>
  int64_t place_table(size_t source, Table& table);
  void place_cache(size_t source);
  ByteRange append(size_t source, int request);
  void draw_lists(size_t source);
  void spoil(size_t source, int request, int token);
  static void fill(std::span<const std::byte> values, std::span<std::byte> first,
                   std::span<std::byte> second);
  int lead_of(int request) const { return shape_.lead > 0 ? shape_.lead + request % 3 * 7 : 0; }

  // generate_keys.cpp
  void add_keys();
  std::vector<int> place_requests();
  void share_pages(int request);

  // generate_masks.cpp
  void deal_keys();
  void draw_masks();
  void draw_bias();
  void draw_blocks();
  bool is_valid_in_block(int request, int position);

  Shape shape_;
  std::mt19937_64 random_{1};
  Draw q_draw_;
  Placement q_, q_rope_;
  std::array<Pool, kSources> pools_;
};

}  // namespace mla::harness
