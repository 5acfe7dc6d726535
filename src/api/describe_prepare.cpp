#include "src/api/describe_prepare.hpp"

#include <array>
#include <bit>
#include <cmath>

#include "src/api/boundary.hpp"
#include "src/api/describe_cache.hpp"

namespace mla::api {
namespace {

// The paths to a transform's fields, and to those of its cache.
struct TransformPaths {
  const char* whole;
  const char* own;
  const char* cache;
  const char* pool;
};

#define MLA_PATHS(i)                                                                          \
  TransformPaths{"transforms[" #i "]", "transforms[" #i "]->", "transforms[" #i "]->cache->", \
                 "transforms[" #i "]->pool->"}
constexpr std::array<TransformPaths, kMaxTransforms> kTransformPaths{
    MLA_PATHS(0), MLA_PATHS(1), MLA_PATHS(2), MLA_PATHS(3), MLA_PATHS(4), MLA_PATHS(5)};
#undef MLA_PATHS

class TransformReader {
 public:
  TransformReader(const mla_prepare_args& args, int index, int tokens)
      : args_(args),
        paths_(kTransformPaths[index]),
        given_(read_struct(paths_.whole, args.transforms[index])),
        tokens_(tokens) {}

  Transform read() {
    require_zero(field("reserved"), given_.reserved);
    read_values();
    if (given_.pool != nullptr) read_pool(read_struct(field("pool"), given_.pool));
    read_norm();
    read_turn();
    if (given_.hadamard != 0) {
      t_.hadamard = require_block("hadamard", given_.hadamard);
      t_.hadamard_factor = static_cast<float>(1 / std::sqrt(t_.hadamard));
    }
    given_.cache != nullptr ? read_cache() : read_out();
    read_scale_floor();
    read_head_weights();
    t_.pool.aligned = t_.aligned;
    return t_;
  }

 private:
  Field field(const char* name) const { return {paths_.own, name}; }

  // A format that is BF16, FP16 or FP32, and by default that of the values.
  Code code_of(const char* name, mla_format format) const {
    return format == 0 ? t_.code : read_plain_code(field(name), format);
  }

  int require_chunks(const char* name, int value, int most) const {
    if (value < kChunkValues || value > most || value % kChunkValues != 0)
      reject("{} is {}; it must be a multiple of 8, from 8 to {}", field(name), value, most);
    return value;
  }

  // The size of the blocks in which a row is rotated or scaled.
  int require_block(const char* name, int size) const {
    if (size < kChunkValues || size > kStepWidth || !std::has_single_bit<unsigned>(size) ||
        t_.width % size != 0) {
      reject("{} is {}; it must be 8, 16, 32, 64 or 128, and divide the width, which is {}",
             field(name), size, t_.width);
    }
    return size;
  }

  template <class T>
  T* require_values(Field name, T* pointer, Code code) {
    if (tokens_ > 0) require_pointer(name, pointer);
    require_aligned(name, pointer, bits_of(code) / 8);
    t_.aligned = t_.aligned && reinterpret_cast<uintptr_t>(pointer) % kChunkBytes == 0;
    return pointer;
  }

  // Of [tokens, heads, elements].
  Tensor place(Field name, Field strides_name, const void* data, const mla_strides& strides,
               int elements, int element_bytes, bool is_output = false) const {
    if (strides.request != 0)
      reject("{}.request is {}; it must be 0", strides_name, strides.request);
    if (tokens_ > 0) require_pointer(name, data);
    return make_tensor({name,
                        strides_name,
                        "request",
                        data,
                        {0, strides.token, strides.head},
                        {1, tokens_, t_.heads.value()},
                        elements,
                        element_bytes,
                        is_output});
  }

  void read_values() {
    constexpr int kMaxWidth = 1 << 16;
    constexpr int kMaxRatio = 1024;
    // The rows of all the transforms together stay inside an int.
    const int most_heads = std::min(kMaxHeads, kMaxRows / 8 / std::max(tokens_, 1));
    t_.heads = Divisor(require_range(field("heads"), or_default(given_.heads, 1), 1,
                                     given_.pool != nullptr ? 1 : most_heads));
    t_.rows = tokens_ * t_.heads.value();
    t_.width =
        require_chunks("width", given_.width, given_.pool != nullptr ? kMaxPoolWidth : kMaxWidth);
    t_.ratio =
        Divisor(require_range(field("ratio"), or_default<int64_t>(given_.ratio, 1), 1, kMaxRatio));
    t_.code =
        read_plain_code(field("format"), or_default<mla_format>(given_.format, MLA_FORMAT_BF16));
    t_.aligned = true;
    if (given_.pool == nullptr) t_.values = place_values(t_.width);
  }

  Tensor place_values(int row) {
    const Tensor values = place(field("values"), field("strides"), given_.values, given_.strides,
                                row, bits_of(t_.code) / 8);
    t_.aligned = t_.aligned && is_aligned(values);
    return values;
  }

  void read_pool(const mla_pool& given) {
    const auto own = [&](const char* name) { return Field{paths_.pool, name}; };
    require_zero(own("reserved"), given.reserved);
    const int groups = require_either(own("overlap"), given.overlap, "0", "1") ? 2 : 1;
    Pool& pool = t_.pool;
    pool.ratio = t_.ratio.value();
    pool.span = groups * pool.ratio;
    pool.width = t_.width;
    pool.row = groups * t_.width;
    pool.code = t_.code;
    pool.values = place_values(pool.row);
    pool.gates = {
        static_cast<char*>(const_cast<void*>(require_values(own("gates"), given.gates, t_.code))),
        0,
        read_stride(own("gates_stride"), given.gates_stride, tokens_, pool.row) * bits_of(t_.code) /
            8};
    if (given.bias != nullptr) pool.bias = require_values(own("bias"), given.bias, Code::kFloat);

    constexpr int kMaxRing = 1 << 16;
    pool.table_len = require_range(own("table_len"), given.table_len, 0, kMaxKeys);
    const bool is_paged = pool.table_len > 0;
    if (!is_paged) require_zero(own("table_stride"), given.table_stride, " when table_len is 0");
    pool.table_stride =
        require_range(own("table_stride"), or_default(given.table_stride, given.table_len),
                      pool.table_len, INT_MAX);
    pool.ring = Divisor(require_range(own("ring"), given.ring, is_paged ? 1 : pool.span, kMaxRing));
    pool.states = require_range(own("states"), given.states, 1, kMaxRows);
    pool.state = require_values(own("state"), given.state, Code::kFloat);
    pool.state_stride = read_stride(own("state_stride"), given.state_stride, pool.states,
                                    given.ring * 2 * pool.row);
    t_.aligned = t_.aligned && is_aligned(pool.gates) && pool.state_stride % 4 == 0;

    pool.batch = require_range(own("batch"), given.batch, tokens_ > 0 ? 1 : 0, kMaxBatch);
    pool.requests.tokens = tokens_;
    pool.requests.offsets = given.q_offsets;
    pool.state_indices = given.state_indices;
    if (tokens_ == 0) return;
    require_apart_from_out(field("values"), given_.values, given_.out);
    require_array(own("state_indices"), given.state_indices);
    allow_array(own("q_offsets"), given.q_offsets);
    if (given.q_offsets != nullptr) return;
    if (tokens_ % pool.batch != 0)
      reject("{} is {}; without q_offsets it must divide tokens, which is {}", own("batch"),
             pool.batch, tokens_);
    pool.requests.q_len = tokens_ / pool.batch;
    pool.saves_at_once = is_paged || pool.requests.q_len + pool.span - 1 <= given.ring;
  }

  void read_norm() {
    require_range(field("norm"), given_.norm, MLA_NORM_NONE, MLA_NORM_LAYER);
    if (given_.norm == MLA_NORM_NONE) {
      require_null(field("norm_weight"), given_.norm_weight, " without a norm");
      require_null(field("norm_bias"), given_.norm_bias, " without a norm");
      return;
    }
    Norm& norm = t_.norm;
    norm.width = require_chunks("norm_width", or_default(given_.norm_width, t_.width), t_.width);
    norm.subtracts_mean = given_.norm == MLA_NORM_LAYER;
    norm.epsilon = or_default(given_.epsilon, 1e-6F);
    if (!std::isnormal(norm.epsilon) || norm.epsilon < 0)
      reject("{} is {}; it must be positive and finite, or 0 for 1e-6", field("epsilon"),
             norm.epsilon);
    norm.code = code_of("weight_format", given_.weight_format);
    const auto read = [&](const char* name, const void* data) {
      return static_cast<const char*>(data != nullptr ? require_values(field(name), data, norm.code)
                                                      : nullptr);
    };
    norm.weight = read("norm_weight", given_.norm_weight);
    norm.bias = read("norm_bias", given_.norm_bias);
  }

  void read_turn() {
    require_range(field("turn"), given_.turn, MLA_TURN_NONE, MLA_TURN_FIRST);
    Turn& turn = t_.turn;
    turn.pairs_halves =
        require_either(field("pairing"), given_.pairing, "MLA_ROPE_INTERLEAVED", "MLA_ROPE_HALVES");
    turn.sine_sign = require_either(field("inverse"), given_.inverse, "0", "1") ? -1 : 1;
    if (given_.turn == MLA_TURN_NONE) {
      require_zero(field("inverse"), given_.inverse, " when turn is MLA_TURN_NONE");
      return;
    }
    const int d_rope = args_.d_rope;
    if (d_rope < kChunkValues || d_rope > t_.width || d_rope % kChunkValues != 0)
      reject("d_rope is {}; it must be a multiple of 8, from 8 to {}, which is {}", d_rope,
             field("width"), t_.width);
    if (turn.pairs_halves && (d_rope < 16 || kStepWidth % d_rope != 0 || t_.width % d_rope != 0))
      reject(
          "d_rope is {}; with MLA_ROPE_HALVES it must be 16, 32, 64 or 128, and divide {}, which "
          "is {}",
          d_rope, field("width"), t_.width);
    turn.width = d_rope;
    turn.first_col = given_.turn == MLA_TURN_LAST ? t_.width - d_rope : 0;
  }

  void read_cache() {
    require_null(field("out"), given_.out, " when cache is set");
    require_null(field("scales"), given_.scales, " when cache is set");
    const CacheView cache(paths_.cache, read_struct(field("cache"), given_.cache));
    const KeyShape& shape = cache.shape();
    if (shape.d_qk != t_.width || shape.kv_heads != t_.heads.value()) {
      reject(
          "{} and its heads are {} and {}; they must be the cache's d_qk and kv_heads, {} and {}",
          field("width"), t_.width, t_.heads.value(), shape.d_qk, shape.kv_heads);
    }
    t_.slots = read_integers(paths_.own, "slots", given_.slots, given_.slots_64, tokens_ > 0);
    t_.pages = cache.pages(tokens_ > 0);
    t_.target = cache.rows(tokens_ > 0 ? Access::kWrite : Access::kNone);
    t_.packing = packing_or_q8(shape.format);
    t_.packing.scheme.fnuz = t_.target.scheme.fnuz;
    t_.aligned = t_.aligned && is_aligned(t_.target);
  }

  void read_out() {
    require_null(field("slots"), given_.slots, " when cache is NULL");
    require_null(field("slots_64"), given_.slots_64, " when cache is NULL");
    const mla_format format = given_.out_format;
    const bool is_quantized = format == MLA_FORMAT_E4M3 || format == MLA_FORMAT_E2M1;
    if (!is_quantized && format != 0 && format != MLA_FORMAT_FP32 && format != MLA_FORMAT_BF16 &&
        format != MLA_FORMAT_FP16)
      reject("{} is {}; it must be 0, or MLA_FORMAT_BF16, _FP16, _FP32, _E4M3 or _E2M1",
             field("out_format"), format);
    QuantScheme& scheme = t_.packing.scheme;
    scheme.latent = scheme.rope = !is_quantized               ? code_of("out_format", format)
                                  : format == MLA_FORMAT_E4M3 ? Code::kE4m3
                                                              : Code::kE2m1;
    scheme.fnuz = require_either(field("out_encoding"), given_.out_encoding, "MLA_ENCODING_OCP",
                                 "MLA_ENCODING_FNUZ");
    if (format != MLA_FORMAT_E4M3)
      require_zero(field("out_encoding"), given_.out_encoding,
                   " unless out_format is MLA_FORMAT_E4M3");

    const int bits = bits_of(scheme.latent);
    t_.target.rope_col = t_.width;
    t_.target.latent = place(field("out"), field("out_strides"), given_.out, given_.out_strides,
                             bits < 8 ? t_.width / 2 : t_.width, std::max(bits / 8, 1), true);
    t_.aligned = t_.aligned && is_aligned(t_.target.latent);
    const Tensor& out = t_.target.latent;
    if (tokens_ > 0 && out.data == t_.values.data &&
        (bits != bits_of(t_.code) || out.token_stride != t_.values.token_stride ||
         out.head_stride != t_.values.head_stride))
      reject("{} is the same as values; its format and strides must then be the same too",
             field("out"));

    if (is_quantized) {
      read_scales();
    } else {
      require_null(field("scales"), given_.scales,
                   " unless out_format is MLA_FORMAT_E4M3 or _E2M1");
    }
    t_.target.scheme = scheme;
  }

  void read_scales() {
    QuantScheme& scheme = t_.packing.scheme;
    const int group = require_block("group_size", or_default(given_.group_size, kStepWidth));
    scheme.group_log2 = std::countr_zero<unsigned>(group);
    t_.packing.d_qk = t_.width;
    const auto format = or_default<mla_format>(given_.scale_format, MLA_FORMAT_FP32);
    if (format != MLA_FORMAT_FP32 && format != MLA_FORMAT_E8M0)
      reject("{} is {}; it must be 0, MLA_FORMAT_FP32 or MLA_FORMAT_E8M0", field("scale_format"),
             format);
    scheme.scale = format == MLA_FORMAT_FP32 ? Code::kFloat : Code::kE8m0;
    if (given_.scales == nullptr && given_.folded != nullptr && group == t_.width) return;

    if (tokens_ > 0) require_pointer(field("scales"), given_.scales);
    const mla_scale_strides& strides = given_.scale_strides;
    const int words = ceil_div(t_.width / group, format == MLA_FORMAT_FP32 ? 1 : 4);
    const Tensor scales = make_tensor({field("scales"),
                                       field("scale_strides"),
                                       "token",
                                       given_.scales,
                                       {strides.token, strides.head, strides.word},
                                       {tokens_, t_.heads.value(), words},
                                       1,
                                       sizeof(uint32_t),
                                       true,
                                       {"head", "word"}});
    t_.target.scales = {scales.data, 0, scales.outer_stride, scales.token_stride};
    t_.scale_word_stride = scales.head_stride;
  }

  void read_scale_floor() {
    const QuantScheme& scheme = t_.packing.scheme;
    t_.min_scale_log2 = min_scale_log2(scheme);
    const float floor = given_.amax_floor;
    if (floor == 0) return;
    if (!t_.packing.is_block() || scheme.scale == Code::kE4m3)
      reject("{} is {}; it must be 0 unless the result's scales are powers of two",
             field("amax_floor"), floor);
    if (!std::isfinite(floor) || floor < 0)
      reject("{} is {}; it must be positive and finite, or 0 for the default", field("amax_floor"),
             floor);
    const double ratio = double{floor} / scheme.minifloat(scheme.latent).largest;
    t_.min_scale_log2 = std::max(static_cast<int>(std::ceil(std::log2(ratio))), FLT_MIN_EXP - 1);
  }

  void read_head_weights() {
    if (given_.head_weights == nullptr && given_.folded == nullptr) return;
    require_null(field("cache"), given_.cache, " when head_weights is set");
    HeadWeights& weights = t_.head_weights;
    weights.code = code_of("head_weight_format", given_.head_weight_format);
    const int64_t stride = read_stride(field("head_weights_stride"), given_.head_weights_stride,
                                       tokens_, t_.heads.value());
    weights.given = place(field("head_weights"), field("head_weights_stride"), given_.head_weights,
                          {0, stride, 1}, 1, bits_of(weights.code) / 8);
    weights.factor = or_default(given_.head_factor, 1.0F);
    if (tokens_ > 0) require_array(field("folded"), given_.folded);
    weights.folded = given_.folded;
  }

  const mla_prepare_args& args_;
  TransformPaths paths_;
  mla_transform given_;
  int tokens_;
  Transform t_;
};

}  // namespace

Prepare describe(const mla_prepare_args& args, FaultFlags faults) {
  require_zero("reserved", args.reserved);
  Prepare p;
  p.faults = faults;
  p.tokens = require_range("tokens", args.tokens, 0, kMaxRows / 8);
  p.count = require_range("count", args.count, 1, kMaxTransforms);
  require_pointer("transforms", args.transforms);
  bool turns = false;
  bool groups = false;
  for (int index = 0; index < p.count; ++index) {
    Transform& t = p.transforms[index] = TransformReader(args, index, p.tokens).read();
    t.pool.faults = faults;
    turns = turns || t.turn.width > 0;
    groups = groups || t.ratio.value() > 1 || t.pool.exists();
  }
  p.positions = read_integers("", "positions", args.positions, args.positions_64,
                              p.tokens > 0 && (turns || groups));
  if (!turns) return p;
  p.cos_sin_code = read_plain_code("cos_sin_format",
                                   or_default<mla_format>(args.cos_sin_format, MLA_FORMAT_FP32));
  require_aligned("cos_sin", require_pointer("cos_sin", args.cos_sin), bits_of(p.cos_sin_code) / 8);
  p.cos_sin = static_cast<const char*>(args.cos_sin);
  if (reinterpret_cast<uintptr_t>(p.cos_sin) % kChunkBytes != 0) {
    for (Transform& t : p.transforms) t.aligned = t.aligned && t.turn.width == 0;
  }
  p.max_positions = require_range("max_positions", args.max_positions, 1, INT_MAX);
  return p;
}

}  // namespace mla::api
