#include "tests/random/shapes.hpp"

namespace mla::test {
namespace {

int divide_up(int a, int b) { return (a + b - 1) / b; }

// Most shapes suit a tuned kernel, since those have the most paths.
class ShapeDrawer {
 public:
  explicit ShapeDrawer(Trial& trial)
      : dice_(trial), is_tuned_(trial.percent(75)), wide_(trial.wide_format()) {
    s_.out_format = wide_;
    s_.layout = dice_.layout(is_tuned_);
  }

  Shape cache() {
    draw_cache();
    s_.heads = s_.kv_heads;
    draw_keys(dice_.size(1, 12 * dice_.scale), 30 * dice_.scale);
    return s_;
  }

  Shape attention() {
    const bool has_cache = dice_.percent(72);
    has_cache ? draw_cache() : draw_plain_keys();
    s_.split_q = s_.d_rope > 0 && dice_.percent(25);
    s_.e4m3_q = has_cache && dice_.percent(s_.format == MLA_FORMAT_E4M3 ? 50 : 8);
    s_.fp8_products = s_.e4m3_q && dice_.percent(50);
    s_.float_q = !s_.e4m3_q && dice_.percent(6);
    s_.float_out = dice_.percent(s_.float_q ? 70 : 2);
    s_.softcap = dice_.percent(4) ? dice_.pick({1.0F, 8.0F, 50.0F}) : 0;
    s_.int16_products = !s_.e4m3_q &&
                        (s_.format == MLA_FORMAT_FP16 || s_.format == MLA_FORMAT_Q8_0) &&
                        dice_.percent(50);
    s_.prefill = dice_.percent(has_cache ? 25 : 85);
    s_.invariant = dice_.percent(20);
    s_.max_logits = dice_.percent(30);
    s_.logit_deviation = dice_.between(10, 40) / 10.0;
    // They can leave one row with most of a request's norm, and make fp16 subnormal.
    s_.sinks = s_.d_v >= kLeastValues / 2 && dice_.percent(25);
    if (s_.sinks && wide_ == MLA_FORMAT_FP16) s_.logit_deviation = 1;

    const int group = has_cache ? dice_.size(1, dice_.scale > 1 ? 140 : 70) / s_.kv_heads
                                : dice_.pick({1, 1, 2, 3});
    s_.heads = s_.kv_heads * std::max(group, divide_up(kLeastValues, s_.d_v * s_.kv_heads));
    if (s_.sinks) s_.heads *= divide_up(4, s_.heads);
    const int rows = (60 + 30 * dice_.scale) * 512 / std::max(s_.d_v, 128);
    draw_queries(rows / s_.heads);
    draw_keys(static_cast<int>(s_.kv_lens.size()), (250 + 100 * dice_.scale) / s_.kv_heads);

    if (has_cache && dice_.percent(40)) draw_lists();
    if (s_.topk == 0 || s_.positions) draw_mask();
    if (has_cache && s_.topk == 0 && dice_.percent(8)) draw_window();
    if (s_.topk == 0 && s_.second.format == 0) draw_dense_extras();
    return s_;
  }

  Shape select() {
    s_.out_format = 0;
    s_.format =
        is_tuned_ || dice_.percent(50)
            ? dice_.pick({MLA_FORMAT_FP8_132, MLA_FORMAT_FP8_132_SHUFFLED, MLA_FORMAT_FP8_132_MX})
            : MLA_FORMAT_BF16;
    if (!is_tuned_ && s_.format != MLA_FORMAT_BF16 && dice_.percent(50))
      s_.encoding = MLA_ENCODING_FNUZ;
    if (s_.encoding == MLA_ENCODING_OCP && dice_.percent(15)) s_.format = MLA_FORMAT_FP4_68;
    s_.e4m3_q = is_tuned_ || dice_.percent(50);
    s_.fp8_products = dice_.percent(50);
    s_.heads = dice_.pick({32, 64, dice_.size(1, 128)});
    draw_pages();
    draw_queries(4 + 2 * dice_.scale);
    draw_keys(static_cast<int>(s_.kv_lens.size()), 300 * dice_.scale);
    s_.causal = dice_.percent(50);
    s_.topk = dice_.size(1, 50 * dice_.scale);
    s_.positions = dice_.percent(50);
    return s_;
  }

 private:
  Storage draw_storage() {
    Storage storage = dice_.pick(all_storages());
    if (is_tuned_) storage.encoding = dice_.percent(85) ? MLA_ENCODING_OCP : storage.encoding;
    if (dice_.percent(35) || reference::is_16_bit(storage.format)) storage = {wide_};
    return storage;
  }

  void draw_pages() {
    s_.page_size = dice_.pick({64, 64, 16, 1, 256, dice_.size(1, 100)});
    s_.csr = dice_.percent(30);
  }

  void draw_widths(int most_qk, int most_v) {
    const int step = dice_.pick({1, 8, 32});
    s_.d_qk = dice_.between(divide_up(8, step), most_qk / step) * step;
    s_.d_v = dice_.between(divide_up(8, step), most_v / step) * step;
  }

  void draw_cache() {
    const Storage storage = draw_storage();
    s_.format = storage.format;
    s_.encoding = storage.encoding;
    s_.d_qk = dice_.pick({576, 576, 512});
    const bool is_padded = is_tuned_ && dice_.percent(25);
    const int rope = is_padded ? dice_.pick({64, 32, 16, 0}) : 64;
    if (is_padded) s_.d_qk = dice_.between(1, 8) * 64 + rope;
    if (is_padded && reference::token_bytes(s_.format) == 0)
      s_.d_v = s_.d_qk - rope - dice_.pick({0, 0, 0, 8, 40});
    const bool is_wide = reference::token_bytes(s_.format) == 0 && dice_.percent(4);
    if (is_wide && is_tuned_) std::tie(s_.d_qk, s_.d_v) = std::pair{1024 + rope, 1024};
    if (!is_tuned_) draw_widths(is_wide ? 1088 : 576, is_wide ? 1024 : 512);
    if (reference::token_bytes(s_.format) != 0) s_.d_qk = reference::token_values(s_.format);
    if (s_.format == MLA_FORMAT_Q8_0)
      s_.d_qk = divide_up(s_.d_qk, reference::kQ8Values) * reference::kQ8Values;
    s_.d_v = std::min(s_.d_v, s_.d_qk);
    s_.d_rope = is_tuned_ ? rope : dice_.between(1, s_.d_qk - 1);
    if (is_tuned_ && reference::token_bytes(s_.format) != 0) s_.d_rope = 64;
    s_.split_cache = s_.d_rope > 0 && dice_.percent(25);
    if (reference::trailing_bytes(s_.format) == 0) s_.kv_heads = dice_.pick({1, 1, 1, 1, 2, 3});
    draw_pages();
  }

  void draw_plain_keys() {
    s_.keys = dice_.pick({Keys::kByRequest, Keys::kByOffsets, Keys::kByStarts});
    s_.format = wide_;
    s_.d_qk = dice_.pick({192, 192, 128, 64});
    s_.d_v = std::min(s_.d_qk, 128);
    s_.d_rope = s_.d_qk - s_.d_v;
    if (is_tuned_ && dice_.percent(40)) {
      s_.d_qk = dice_.pick({96, 192, 256, 8 * dice_.between(5, 32)});
      s_.d_v = dice_.pick({s_.d_qk, 8 * dice_.between(1, 32)});
      s_.d_rope = s_.d_qk > 96 ? 64 : 32;
    }
    if (!is_tuned_) {
      draw_widths(256, 256);
      s_.d_rope = dice_.between(1, s_.d_qk - 1);
    }
    s_.split_cache = s_.d_rope > 0 && dice_.percent(25);
    s_.shared_rope = s_.d_rope > 0 && dice_.percent(25);
    s_.kv_heads = dice_.between(1, 4);
  }

  // Of about `tokens` in all, at most. This decides the batch.
  void draw_queries(int tokens) {
    const int most = s_.prefill ? dice_.between(1, std::max(tokens, 1)) : dice_.size(1, 8);
    s_.q_len = dice_.percent(s_.prefill ? 10 : 50) ? 1 : std::min(most, std::max(tokens, 1));
    s_.kv_lens.resize(dice_.size(1, std::min(tokens / s_.q_len, 5 * dice_.scale)));
    if (!dice_.percent(40)) return;
    s_.q_lens.resize(s_.kv_lens.size());
    for (int& count : s_.q_lens) count = dice_.percent(10) ? 0 : dice_.between(1, s_.q_len);
  }

  // Likewise.
  void draw_keys(int batch, int keys) {
    const int longest = dice_.percent(50) ? divide_up(2 * keys, batch + 1) : dice_.size(1, keys);
    s_.kv_lens.assign(batch, divide_up(longest, batch));
    if (dice_.percent(15)) return;
    for (int& length : s_.kv_lens) {
      const int most = std::min(longest, keys);
      length = dice_.percent(60) ? dice_.between(0, most) : dice_.size(0, most);
      keys = std::max(keys - length, 8);
    }
  }

  void draw_lists() {
    s_.topk = dice_.size(1, 100 + 30 * dice_.scale);
    s_.positions = dice_.percent(30);
    s_.holes = dice_.pick({0.0, 0.0, 0.1, 0.9});
    s_.list_lengths = dice_.percent(40);
    if (dice_.percent(35)) draw_second();
  }

  // A window, beside a second cache that may have no selection either.
  void draw_window() {
    s_.mask = dice_.pick({MLA_MASK_WINDOW, MLA_MASK_WINDOW, MLA_MASK_WINDOW_TOP_LEFT});
    s_.window_left = dice_.size(0, 300);
    s_.window_right = dice_.pick({0, dice_.size(0, 20)});
    draw_second();
    if (dice_.percent(40)) return;
    s_.second.topk = 0;
    s_.second.ratio = s_.ranks == 0 ? dice_.size(0, 128) : 0;
  }

  void draw_second() {
    Storage second = dice_.percent(50) ? Storage{s_.format, s_.encoding} : draw_storage();
    const bool fits = reference::token_bytes(second.format) == 0 ||
                      (reference::token_values(second.format) == s_.d_qk &&
                       (s_.kv_heads == 1 || reference::trailing_bytes(second.format) == 0));
    if (second.format == MLA_FORMAT_Q8_0 && s_.d_qk % reference::kQ8Values != 0) return;
    if (fits)
      s_.second = {second.format, second.encoding, dice_.size(1, 64), dice_.size(1, 200),
                   dice_.percent(30)};
  }

  void draw_mask() {
    s_.mask = dice_.percent(50) ? dice_.between(0, 1) : dice_.between(0, MLA_MASK_WINDOW_TOP_LEFT);
    if (s_.mask >= MLA_MASK_WINDOW) {
      s_.window_left = dice_.pick({-1, dice_.size(0, 1000), dice_.size(0, 1000)});
      s_.window_right = dice_.pick({-1, 0, dice_.size(0, 200)});
    }
    if (dice_.percent(15)) s_.lead = dice_.size(1, 200);
    if (!dice_.percent(12)) return;
    s_.ranks = dice_.between(1, 4);
    s_.rank = dice_.between(0, s_.ranks - 1);
    s_.run = dice_.size(1, 70);
  }

  void draw_dense_extras() {
    s_.tree = s_.mask <= MLA_MASK_CAUSAL && s_.q_len <= 64 && dice_.percent(15);
    const int64_t logits = int64_t{s_.heads} * s_.q_len * std::ranges::max(s_.kv_lens);
    if (logits * std::ssize(s_.kv_lens) < 1 << 18 && dice_.percent(is_tuned_ ? 20 : 35)) {
      using enum harness::BiasValues;
      s_.bias = {dice_.pick({MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16}),
                 dice_.percent(50),
                 dice_.percent(50),
                 dice_.percent(is_tuned_ ? 20 : 50),
                 dice_.pick({kRandom, kRandom, kZeros, kBand}),
                 dice_.pick({1, 8})};
      if (is_tuned_ && s_.keys == Keys::kPaged) s_.bias.format = MLA_FORMAT_FP16;
    }
    if (s_.heads <= 16 && dice_.percent(s_.keys == Keys::kPaged ? 10 : 30)) {
      s_.block_list = dice_.size(1, 40);
      s_.block_sizes = dice_.percent(50);
      s_.holes = dice_.pick({0.0, 0.2});
      s_.list_lengths = dice_.percent(40);
    } else if (s_.keys == Keys::kPaged && s_.lead == 0 && s_.ranks == 0 && dice_.percent(20)) {
      draw_groups();
    }
  }

  void draw_groups() {
    for (std::span<const int> rest = s_.kv_lens; !rest.empty();) {
      const int requests = dice_.size(0, static_cast<int>(rest.size()));
      const int shortest = requests > 0 ? std::ranges::min(rest.first(requests)) : 0;
      s_.groups.push_back({requests, dice_.between(0, std::max(shortest - s_.q_len, 0))});
      rest = rest.subspan(requests);
    }
  }

  Trial& dice_;
  bool is_tuned_;
  mla_format wide_;
  Shape s_;
};

}  // namespace

Shape draw_cache_shape(Trial& trial) { return ShapeDrawer(trial).cache(); }
Shape draw_attention_shape(Trial& trial) { return ShapeDrawer(trial).attention(); }

Shape draw_backward_shape(Trial& trial) {
  for (;;) {
    const Shape s = draw_attention_shape(trial);
    if (s.prefill && reference::is_16_bit(s.format) && !s.e4m3_q && !s.float_q && !s.float_out &&
        s.second.format == 0 && s.d_qk <= 576 && s.d_v <= 512)
      return s;
  }
}

Shape draw_select_shape(Trial& trial) { return ShapeDrawer(trial).select(); }

}  // namespace mla::test
