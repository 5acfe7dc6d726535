// Argument validation. An input picks a valid call, and then overwrites words of its structs. The
// kernels are dry, so device pointers may be anything, and a struct has just the bytes it claims.
#include <fuzzer/FuzzedDataProvider.h>
#include <mla/backward.h>
#include <mla/prepare.h>
#include <mla/select.h>

#include <array>
#include <cstring>
#include <deque>
#include <map>

#include "tests/fuzz/fuzz.hpp"

namespace mla::fuzz {
namespace {

// A valid address that is never followed. As a host pointer, it stands for the struct's child.
struct Address {
  template <class T>
  operator T*() const {                                     // NOLINT(google-explicit-constructor)
    return reinterpret_cast<T*>(uintptr_t{++count} << 32);  // NOLINT(performance-no-int-to-ptr)
  }
  mutable uint32_t count = 0;
};

// The structs of one call, as bytes.
class Structs {
 public:
  struct Node {
    std::vector<char> bytes;
    std::map<size_t, Node*> children;  // by offset; null for a kernel's name
    size_t list_offset = 0;            // of an array of 32 pointers to the child there
  };

  template <class Struct>
  Node* add(const Struct& value, const std::map<size_t, Node*>& children = {}) {
    constexpr size_t kNewerBytes = 16;
    Node& node = nodes_.emplace_back(std::vector<char>(sizeof value + kNewerBytes), children);
    std::memcpy(node.bytes.data(), &value, sizeof value);
    return &node;
  }

  void edit(FuzzedDataProvider& input) {
    std::vector<char>& bytes = nodes_[input.ConsumeIntegral<uint8_t>() % nodes_.size()].bytes;
    const size_t offset = input.ConsumeIntegral<uint8_t>() * size_t{4} % (bytes.size() - 4);
    const auto kind = input.ConsumeIntegral<uint8_t>();
    const auto small = input.ConsumeIntegral<int8_t>();
    uint64_t value = 0;
    std::memcpy(&value, &bytes[offset], sizeof value);
    const std::array<uint64_t, 4> choices{static_cast<uint64_t>(small), value + small,
                                          (uint64_t{1} << (small & 63)) + (small >> 6) + 1,
                                          kind % 4 == 3 ? input.ConsumeIntegral<uint64_t>() : 0};
    std::memcpy(&bytes[offset], &choices[kind % 4], (kind & 4) != 0 ? 8 : 4);
  }

  // NOLINTNEXTLINE(misc-no-recursion): the structs are a tree
  void* place(const Node& node) {
    uint32_t claimed = 0;
    std::memcpy(&claimed, node.bytes.data(), sizeof claimed);
    std::vector<char> bytes = node.bytes;
    for (const auto& [offset, child] : node.children) {
      uint64_t word = 0;
      std::memcpy(&word, &bytes[offset], sizeof word);
      if (word == 0) continue;
      const void* pointer = child != nullptr ? place(*child) : word % 2 == 0 ? "dry" : "other";
      if (offset == node.list_offset)
        pointer = static_cast<const void*>(lists_.emplace_back(32, pointer).data());
      std::memcpy(&bytes[offset], static_cast<const void*>(&pointer), sizeof pointer);
    }
    bytes.resize(claimed >= sizeof claimed && claimed <= 4096 ? claimed : sizeof claimed);
    return placed_.emplace_back(bytes.begin(), bytes.end()).data();
  }

 private:
  std::deque<Node> nodes_;
  std::deque<std::vector<char>> placed_;
  std::deque<std::vector<const void*>> lists_;
};

class Call {
 public:
  explicit Call(FuzzedDataProvider& input) : input_(input) {}

  void make() {
    const std::array calls{&Call::attend, &Call::attend, &Call::attend, &Call::append,
                           &Call::gather, &Call::merge,  &Call::topk,   &Call::select,
                           &Call::vsa,    &Call::scan,   &Call::prepare};
    (this->*calls[input_.ConsumeIntegral<uint8_t>() % calls.size()])();
  }

 private:
  using Node = Structs::Node;
  static constexpr uint64_t kAmple = uint64_t{1} << 40;

  static mla_context* context() {
    static mla_context* const made = [] {
      const mla_context_args args{sizeof args, MLA_BACKEND_CPU, 0, 1, nullptr, nullptr};
      mla_context* own = nullptr;
      require(mla_context_create(&args, &own) == MLA_OK, "there is a context");
      return own;
    }();
    return made;
  }

  void judge(mla_status status) const {
    require(status == MLA_OK || is_edited_, mla_last_error());
    if (status == MLA_OK || status == MLA_ERROR_DEVICE) return;
    require(status == MLA_ERROR_INVALID_ARGUMENT || status == MLA_ERROR_UNSUPPORTED,
            mla_last_error());
    require(watch.launches == 0, "a refused call launches nothing");
    const auto says = [](const char* words) {
      return std::strstr(mla_last_error(), words) != nullptr;
    };
    require(says(" is ") || says(" are ") ||
                (status == MLA_ERROR_UNSUPPORTED && says(": the call has ")),
            "a refusal says what a field is, or which feature no kernel has");
  }

  template <class Args>
  const Args* edited(const Node* root) {
    for (; input_.remaining_bytes() > 0; is_edited_ = true) structs_.edit(input_);
    watch = {};
    if constexpr (requires(Args args) { args.workspace; }) {
      std::memcpy(&watch.workspace, &root->bytes[offsetof(Args, workspace)], sizeof(uint64_t));
      std::memcpy(&watch.workspace_bytes, &root->bytes[offsetof(Args, workspace_bytes)],
                  sizeof(uint64_t));
    }
    return static_cast<const Args*>(structs_.place(*root));
  }

  template <class Args>
  void run(mla_status (*function)(mla_context*, const Args*, void*), const Node* root) {
    judge(function(context(), edited<Args>(root), nullptr));
  }

  // Then with just the workspace that the query asks for.
  template <class Args>
  void run(mla_status (*function)(mla_context*, const Args*, void*), Node* root,
           mla_status (*query)(mla_context*, const Args*, mla_call_info*)) {
    const mla_status status = function(context(), edited<Args>(root), nullptr);
    judge(status);
    mla_call_info info = MLA_CALL_INFO_INIT;
    const mla_status queried = query(context(), edited<Args>(root), &info);
    judge(queried);
    if (status != MLA_OK) return;
    require(queried == MLA_OK, "a call that runs can be asked about");
    if (info.workspace_bytes > watch.workspace_bytes) return;
    std::memcpy(&root->bytes[offsetof(Args, workspace_bytes)], &info.workspace_bytes,
                sizeof info.workspace_bytes);
    require(function(context(), edited<Args>(root), nullptr) != MLA_ERROR_INVALID_ARGUMENT,
            "the workspace of the query is enough");
  }

  Node* cache(mla_format format, int d_qk = 0) {
    return structs_.add(mla_cache{.struct_size = sizeof(mla_cache),
                                  .format = format,
                                  .num_pages = 100,
                                  .page_size = 64,
                                  .d_qk = d_qk,
                                  .data = any_});
  }

  Node* selection() {
    return structs_.add(
        mla_selection{.struct_size = sizeof(mla_selection), .topk = 128, .indices = any_});
  }

  void attend() {
    using Args = mla_attention_args;
    const auto features = input_.ConsumeIntegral<uint8_t>();
    Args args{.struct_size = sizeof args,
              .batch = 4,
              .heads = 16,
              .q = any_,
              .kv_lens = any_,
              .out = any_,
              .lse = any_,
              .plan = any_,
              .plan_bytes = 1 << 15,
              .workspace = any_,
              .workspace_bytes = kAmple};
    if (features % 4 == 0) {
      args.keys = any_;
    } else {
      args.cache = any_;
      args.page_table = any_;
      args.page_table_len = 8;
      if (features % 4 == 1) args.selection = any_;
      if (features % 4 == 2 && (features & 8) != 0) {
        args.second = any_;
        args.mask = MLA_MASK_WINDOW;
      }
    }
    Node* second = structs_.add(mla_second_cache{.struct_size = sizeof(mla_second_cache),
                                                 .cache = any_,
                                                 .selection = any_,
                                                 .kv_lens = any_,
                                                 .page_table = any_,
                                                 .page_table_len = 8},
                                {{offsetof(mla_second_cache, cache), cache(MLA_FORMAT_FP8_656)},
                                 {offsetof(mla_second_cache, selection), selection()}});
    const mla_keys keys{.struct_size = sizeof keys,
                        .format = MLA_FORMAT_BF16,
                        .d_qk = 192,
                        .d_v = 128,
                        .kv_len = 100,
                        .k = any_,
                        .v = any_};
    const mla_partition partition{sizeof partition, 2, 1, 0, any_};
    const mla_bias bias{.struct_size = sizeof bias, .data = any_, .kv_len = 100};
    const mla_block_lists blocks{sizeof blocks, 1, 4, 0, any_, nullptr, nullptr, 0};
    const mla_shared_prefix prefix{sizeof prefix, 2, any_, any_};
    Node* root = structs_.add(args, {{offsetof(Args, cache), cache(MLA_FORMAT_BF16, 576)},
                                     {offsetof(Args, kernel), nullptr},
                                     {offsetof(Args, selection), selection()},
                                     {offsetof(Args, second), second},
                                     {offsetof(Args, keys), structs_.add(keys)},
                                     {offsetof(Args, partition), structs_.add(partition)},
                                     {offsetof(Args, bias), structs_.add(bias)},
                                     {offsetof(Args, blocks), structs_.add(blocks)},
                                     {offsetof(Args, prefix), structs_.add(prefix)}});
    if ((features & 28) == 20) {
      const mla_prefill_backward_args back{
          .struct_size = sizeof back,
          .forward = any_,
          .d_out = any_,
          .d_q = any_,
          .d_k = any_,
          .d_v = args.keys != nullptr ? static_cast<void*>(any_) : nullptr,
          .workspace = any_,
          .workspace_bytes = kAmple};
      Node* outer = around(back, root);
      outer->children[offsetof(mla_prefill_backward_args, kernel)] = nullptr;
      return run(mla_prefill_backward, outer, mla_prefill_backward_query);
    }
    if ((features & 4) != 0) return run(mla_prefill, root, mla_prefill_query);
    run(mla_get_sched_meta, root);
    run(mla_decode, root, mla_decode_query);
  }

  void append() {
    const mla_append_args args{
        .struct_size = sizeof args, .cache = any_, .tokens = 9, .slots = any_, .keys = any_};
    run(mla_cache_append,
        structs_.add(args, {{offsetof(mla_append_args, cache), cache(MLA_FORMAT_FP8_584)}}));
  }

  void gather() {
    const mla_gather_args args{.struct_size = sizeof args,
                               .batch = 2,
                               .cache = any_,
                               .page_table = any_,
                               .page_table_len = 8,
                               .out_offsets = any_,
                               .out_tokens = 9,
                               .out = any_};
    run(mla_cache_gather,
        structs_.add(args, {{offsetof(mla_gather_args, cache), cache(MLA_FORMAT_E4M3, 576)}}));
  }

  void merge() {
    const mla_states states{
        .struct_size = sizeof states, .format = MLA_FORMAT_BF16, .out = any_, .lse = any_};
    const mla_merge_args args{.struct_size = sizeof args,
                              .batch = 2,
                              .heads = 4,
                              .d_v = 512,
                              .inputs = 2,
                              .states = any_,
                              .out = any_};
    Node* root = structs_.add(args, {{offsetof(mla_merge_args, states), structs_.add(states)}});
    root->list_offset = offsetof(mla_merge_args, states);
    run(mla_merge, root);
  }

  void prepare() {
    const mla_pool pool{.struct_size = sizeof pool,
                        .gates = any_,
                        .state = any_,
                        .states = 3,
                        .ring = 4,
                        .batch = 2,
                        .state_indices = any_};
    mla_transform transform{.struct_size = sizeof transform,
                            .width = 128,
                            .values = any_,
                            .ratio = 4,
                            .norm = MLA_NORM_RMS,
                            .turn = MLA_TURN_LAST};
    if (input_.ConsumeBool()) {
      transform.pool = any_;
      transform.cache = any_;
      transform.slots = any_;
    } else {
      transform.out = any_;
      transform.out_format = MLA_FORMAT_E4M3;
      transform.scales = any_;
    }
    Node* child =
        structs_.add(transform, {{offsetof(mla_transform, pool), structs_.add(pool)},
                                 {offsetof(mla_transform, cache), cache(MLA_FORMAT_FP4_68)}});
    const mla_prepare_args args{.struct_size = sizeof args,
                                .count = 2,
                                .transforms = any_,
                                .tokens = 6,
                                .positions = any_,
                                .cos_sin = any_,
                                .max_positions = 100,
                                .d_rope = 64};
    Node* root = structs_.add(args, {{offsetof(mla_prepare_args, transforms), child}});
    root->list_offset = offsetof(mla_prepare_args, transforms);
    run(mla_prepare, root);
  }

  void topk() {
    run(mla_topk, structs_.add(mla_topk_args{.struct_size = sizeof(mla_topk_args),
                                             .rows = 3,
                                             .len = 100,
                                             .topk = 8,
                                             .scores = any_,
                                             .indices = any_}));
  }

  void select() {
    const mla_select_args args{.struct_size = sizeof args,
                               .batch = 2,
                               .heads = 64,
                               .q = any_,
                               .weights = any_,
                               .cache = any_,
                               .kv_lens = any_,
                               .page_table = any_,
                               .page_table_len = 8,
                               .topk = 8,
                               .indices = any_,
                               .workspace = any_,
                               .workspace_bytes = kAmple};
    run(mla_select,
        structs_.add(args, {{offsetof(mla_select_args, cache), cache(MLA_FORMAT_FP8_132)},
                            {offsetof(mla_select_args, kernel), nullptr}}),
        mla_select_query);
  }

  void vsa() {
    const mla_vsa_args args{.struct_size = sizeof args,
                            .batch = 2,
                            .heads = 4,
                            .d = 64,
                            .q_len = 300,
                            .topk = 2,
                            .q = any_,
                            .k = any_,
                            .v = any_,
                            .out = any_,
                            .workspace = any_,
                            .workspace_bytes = kAmple};
    Node* root = structs_.add(args, {{offsetof(mla_vsa_args, kernel), nullptr}});
    if (input_.ConsumeBool()) return run(mla_vsa, root, mla_vsa_query);
    const mla_vsa_backward_args back{.struct_size = sizeof back,
                                     .forward = any_,
                                     .d_out = any_,
                                     .d_q = any_,
                                     .d_k = any_,
                                     .d_v = any_,
                                     .workspace = any_,
                                     .workspace_bytes = kAmple};
    run(mla_vsa_backward, around(back, root), mla_vsa_backward_query);
  }

  void scan() {
    Node* root = structs_.add(mla_scan_args{.struct_size = sizeof(mla_scan_args),
                                            .batch = 2,
                                            .channels = 12,
                                            .steps = 9,
                                            .states = 16,
                                            .u = any_,
                                            .delta = any_,
                                            .b = any_,
                                            .c = any_,
                                            .out = any_,
                                            .a = any_,
                                            .workspace = any_,
                                            .workspace_bytes = kAmple});
    if (input_.ConsumeBool()) return run(mla_scan, root);
    const mla_scan_backward_args back{.struct_size = sizeof back,
                                      .forward = any_,
                                      .d_out = any_,
                                      .d_u = any_,
                                      .d_delta = any_,
                                      .d_b = any_,
                                      .d_c = any_,
                                      .d_a = any_,
                                      .workspace = any_,
                                      .workspace_bytes = kAmple};
    run(mla_scan_backward, around(back, root), mla_scan_backward_query);
  }

  // The arguments of a backward call.
  template <class Args>
  Node* around(const Args& args, Node* forward) {
    return structs_.add(args, {{offsetof(Args, forward), forward}});
  }

  FuzzedDataProvider& input_;
  Structs structs_;
  Address any_;
  bool is_edited_ = false;
};

}  // namespace
}  // namespace mla::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  mla::fuzz::Call(input).make();
  return 0;
}
