// Entry points that write and read a cache.
#include "kernels/ops/cache/append.hpp"
#include "kernels/ops/cache/gather.hpp"
#include "src/api/boundary.hpp"
#include "src/api/describe_cache.hpp"

using namespace mla;
using namespace mla::api;

namespace {

// One of the two buffers of [tokens, kv_heads, width] that hold keys outside a cache.
struct Part {
  const char* field;
  const char* strides_field;
  const void* data;
  mla_strides strides;
};

QuantizedTensor read_plain_keys(const CacheView& cache, mla_format format, int tokens,
                                const Part& latent, const Part& rope, Access access) {
  SharedFormat chosen;
  chosen.join_given("format", format);
  if (format == 0) chosen.join("cache->format", cache.shape().format);

  const auto place = [&](const Part& part, int width) {
    if (part.strides.request != 0)
      reject("{}.request is {}; it must be 0", part.strides_field, part.strides.request);
    return make_tensor({part.field,
                        part.strides_field,
                        "request",
                        part.data,
                        {0, part.strides.token, part.strides.head},
                        {1, tokens, cache.shape().kv_heads},
                        width,
                        kValueBytes,
                        access == Access::kWrite});
  };
  if (access != Access::kNone) require_pointer(latent.field, latent.data);
  QuantizedTensor keys;
  keys.format = chosen.value();
  keys.rope_col = cache.shape().rope_col(rope.data != nullptr);
  keys.latent = place(latent, keys.rope_col);
  if (rope.data != nullptr) keys.rope = place(rope, cache.shape().rope_width());
  return keys;
}

bool are_aligned(int d_qk, const TensorParts& cache, const TensorParts& keys) {
  return d_qk % kChunkValues == 0 && is_aligned(cache) && is_aligned(keys);
}

Rotation read_rotation(const mla_append_args& args, const CacheView& cache) {
  const bool halves =
      require_either("pairing", args.pairing, "MLA_ROPE_INTERLEAVED", "MLA_ROPE_HALVES");
  const bool is_16 = args.cos_sin_16 != nullptr;
  if (!is_16) require_zero("cos_sin_format", args.cos_sin_format, " when cos_sin_16 is NULL");
  if (args.positions == nullptr && args.positions_64 == nullptr && args.cos_sin == nullptr &&
      !is_16)
    return {};
  const Integers positions =
      read_integers("", "positions", args.positions, args.positions_64, args.tokens > 0);
  Code code = Code::kFloat;
  if (is_16) {
    require_null("cos_sin", args.cos_sin, " when cos_sin_16 is set");
    if (args.cos_sin_format != MLA_FORMAT_BF16 && args.cos_sin_format != MLA_FORMAT_FP16)
      reject("cos_sin_format is {}; it must be MLA_FORMAT_BF16 or MLA_FORMAT_FP16",
             args.cos_sin_format);
    code = read_plain_code("cos_sin_format", args.cos_sin_format);
    require_aligned("cos_sin_16", args.cos_sin_16, kValueBytes);
  } else {
    require_array("cos_sin", args.cos_sin);
  }
  if (cache.shape().rope_width() % 2 != 0)
    reject("cache->d_rope is {}; it must be even when cos_sin is set", cache.shape().rope_width());
  return {positions,
          static_cast<const char*>(is_16 ? args.cos_sin_16 : args.cos_sin),
          code,
          require_range("max_positions", args.max_positions, 1, INT_MAX),
          cache.shape().rope_width() / 2,
          !halves};
}

Append describe(const mla_append_args& args, FaultFlags faults) {
  const CacheView cache("cache->", read_struct("cache", args.cache));
  const int tokens = require_range("tokens", args.tokens, 0, kMaxRows / cache.shape().kv_heads);
  require_zero("reserved", args.reserved);
  Append a;
  a.rows = tokens * cache.shape().kv_heads;
  a.kv_heads = Divisor(cache.shape().kv_heads);
  a.d_qk = cache.shape().d_qk;
  a.slots = read_integers("", "slots", args.slots, args.slots_64, tokens > 0);
  a.pages = cache.pages(tokens > 0);
  a.cache = cache.rows(tokens > 0 ? Access::kWrite : Access::kNone);
  a.keys = read_plain_keys(cache, args.format, tokens, {"keys", "strides", args.keys, args.strides},
                           {"keys_rope", "rope_strides", args.keys_rope, args.rope_strides},
                           tokens > 0 ? Access::kRead : Access::kNone);
  a.aligned = are_aligned(a.d_qk, a.cache, a.keys);
  a.rotation = read_rotation(args, cache);
  a.faults = faults;
  return a;
}

Gather describe(const mla_gather_args& args, FaultFlags faults) {
  require_zero("reserved", args.reserved);
  const CacheView cache("cache->", read_struct("cache", args.cache));
  Gather g;
  g.batch = require_range("batch", args.batch, 0, kMaxBatch);
  // With no room there is nothing to point at, which tells an empty result from a forgotten field.
  const int tokens =
      require_range("out_tokens", args.out_tokens, g.batch > 0 && args.out != nullptr ? 1 : 0,
                    kMaxRows / cache.shape().kv_heads);
  g.ranges.tokens = g.batch > 0 ? tokens : 0;
  const bool is_used = g.ranges.tokens > 0;
  if (is_used) require_array("out_offsets", args.out_offsets);
  allow_array("starts", args.starts);
  g.ranges.offsets = args.out_offsets;
  g.starts = args.starts;
  g.d_qk = cache.shape().d_qk;
  g.kv_heads = Divisor(cache.shape().kv_heads);
  g.pages = cache.pages(is_used);
  read_page_table("", args, g.batch, is_used, g.pages);
  g.cache = cache.rows(is_used ? Access::kRead : Access::kNone);
  g.out = read_plain_keys(cache, args.format, tokens,
                          {"out", "out_strides", args.out, args.out_strides},
                          {"out_rope", "out_rope_strides", args.out_rope, args.out_rope_strides},
                          is_used ? Access::kWrite : Access::kNone);
  g.aligned = are_aligned(g.d_qk, g.cache, g.out);
  g.faults = faults;
  return g;
}

}  // namespace

mla_status mla_cache_append(mla_context* context, const mla_append_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const Append append = describe(read_struct("args", args), ctx.device().faults());
    if (append.rows == 0) return;
    const DeviceScope scope(ctx.device(), stream);
    ctx.row_kernels().append(append, ctx.device(), stream);
  });
}

mla_status mla_cache_gather(mla_context* context, const mla_gather_args* args, void* stream) {
  return guarded(__func__, [&] {
    const Context& ctx = open(context);
    const Gather gather = describe(read_struct("args", args), ctx.device().faults());
    if (gather.ranges.tokens == 0) return;
    const DeviceScope scope(ctx.device(), stream);
    ctx.row_kernels().gather(gather, ctx.device(), stream);
  });
}
