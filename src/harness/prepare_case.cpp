#include "src/harness/prepare_case.hpp"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "src/reference/prepare.hpp"

namespace mla::harness {
namespace {

using reference::Transformer;

// How far each value of `got` is from `exact`, beyond what rounding explains. A kernel's float32
// error may move a value or a scale across a rounding boundary, so slightly different rows count
// too.
Transformer::Row excess_errors(const Transformer& transformer, const Transformer::Row& got,
                               const Transformer::Row& exact) {
  Transformer::Row allowed(exact.size());
  for (const double factor : {1.0, 1 - 1e-5, 1 + 1e-5}) {
    Transformer::Row near = exact;
    for (double& value : near) value *= factor;
    near = transformer.rounded(near);
    for (size_t i = 0; i < exact.size(); ++i)
      allowed[i] = std::max(allowed[i], std::abs(near[i] - exact[i]));
  }
  for (size_t i = 0; i < exact.size(); ++i)
    allowed[i] = std::max(std::abs(got[i] - exact[i]) - allowed[i], 0.0);
  return allowed;
}

}  // namespace

mla_transform PrepareCall::bound(size_t index) const {
  mla_transform transform = transforms[index];
  if (pools[index].struct_size != 0) transform.pool = &pools[index];
  if (caches[index].struct_size != 0) transform.cache = &caches[index];
  return transform;
}

mla_status PrepareCall::call(const Client& client, const Buffer& /*workspace*/) const {
  std::array<mla_transform, kMostTransforms> all{};
  std::array<const mla_transform*, kMostTransforms> list{};
  for (size_t index = 0; index < kMostTransforms; ++index)
    list[index] = &(all[index] = bound(index));
  mla_prepare_args own = args;
  own.transforms = list.data();
  return mla_prepare(client.context(), &own, client.stream());
}

mla_status PrepareCall::call_after(const Client& client,
                                   const mla_attention_args& attention) const {
  mla_transform transform = bound(0);
  transform.values = attention.out;
  const mla_transform* list = &transform;
  mla_prepare_args own = args;
  own.transforms = &list;
  return mla_prefill_and_prepare(client.context(), &attention, &own, client.stream());
}

PrepareCase::PrepareCase(const PrepareShape& shape) : shape_(shape) {
  shape_.first_positions.resize(shape.q_lens.size());
  for (size_t request = 0; request < shape.q_lens.size(); ++request) {
    for (int i = 0; i < shape.q_lens[request]; ++i)
      positions_.push_back(shape_.first_positions[request] + i);
  }
  args.tokens = std::ssize(positions_);
  args.count = static_cast<int>(shape.transforms.size());
  add_integers(args.positions, args.positions_64, positions_);

  args.d_rope = shape.d_rope;
  args.max_positions = std::ranges::max(positions_) + 1;
  args.cos_sin_format = shape.cos_sin_format;
  const reference::Codebook& codes = reference::Codebook::of(shape.cos_sin_format);
  std::vector<std::byte> table(size_t{1} * args.max_positions * shape.d_rope * codes.bits() / 8);
  const int pairs = shape.d_rope / 2;
  for (int64_t position = 0; position < args.max_positions; ++position) {
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * std::pow(100.0, -1.0 * pair / pairs);
      codes.write(table.data(), 2 * position * pairs + pair, std::cos(angle));
      codes.write(table.data(), (2 * position + 1) * pairs + pair, std::sin(angle));
    }
  }
  adopt(args.cos_sin, std::move(table));
  for (size_t index = 0; index < shape.transforms.size(); ++index) add_transform(index);
}

template <class Narrow, class Wide>
void PrepareCase::add_integers(Narrow*& narrow, Wide*& wide, const std::vector<int>& values) {
  if (shape_.has_64_bit_indices) {
    std::ranges::copy(values, allocate(wide, values.size()).begin());
  } else {
    std::ranges::copy(values, allocate(narrow, values.size()).begin());
  }
}

void PrepareCase::add_values(const void*& field, mla_format format, int count, float factor,
                             float mean) {
  Strided array(format, shape_.layout, {1, 1, 1}, count);
  array.draw({}, random_, factor, std::vector(count, mean));
  adopt(field, std::move(array.bytes), array.lead);
}

Strided PrepareCase::draw_rows(const TransformShape& own, int width, bool has_outliers) {
  std::vector<float> centre(width, own.norm == MLA_NORM_LAYER ? 5 : 0);
  for (int col = 5; has_outliers && col < width; col += 197) centre[col] = 100;
  const auto tokens = static_cast<int>(args.tokens);
  Strided rows(own.format, shape_.layout, {1, tokens, own.heads}, width);
  for (int row = 0; row < tokens * own.heads; ++row)
    rows.draw({0, row / own.heads, row % own.heads}, random_, has_outliers ? 1 : 3, centre);
  rows.declared[0] = 0;
  moved_bytes_ += 1.0 * tokens * own.heads * width * alignment_of(own.format);
  return rows;
}

void PrepareCase::add_transform(size_t index) {
  const TransformShape& own = shape_.transforms[index];
  mla_transform& t = transforms[index] = MLA_TRANSFORM_INIT;
  t.heads = own.heads;
  t.width = own.width;
  t.format = own.format;
  t.ratio = own.ratio;
  t.norm = own.norm;
  t.norm_width = own.norm_width;
  t.weight_format = own.weight_format;
  t.turn = own.turn;
  t.pairing = own.pairing;
  t.inverse = own.inverse ? 1 : 0;
  t.hadamard = own.hadamard;
  t.amax_floor = own.amax_floor;
  const int row = own.width * (own.pooling == Pooling::kOverlapping ? 2 : 1);
  adopt(t.values, t.strides, draw_rows(own, row, true));
  if (own.norm != MLA_NORM_NONE && own.weight_format != 0) {
    add_values(t.norm_weight, own.weight_format, own.width, 0.3F, 1);
    if (own.norm == MLA_NORM_LAYER) add_values(t.norm_bias, own.weight_format, own.width, 0.3F, 0);
  }
  if (own.pooling != Pooling::kNone) add_pool(index);
  own.cache_format != 0 ? add_cache(index) : add_out(index);
}

void PrepareCase::add_pool(size_t index) {
  const TransformShape& own = shape_.transforms[index];
  mla_pool& pool = pools[index] = MLA_POOL_INIT;
  pool.overlap = own.pooling == Pooling::kOverlapping ? 1 : 0;
  const int row = (pool.overlap + 1) * own.width;
  Strided gates = draw_rows(own, row, false);
  pool.gates_stride = gates.declared[1];
  adopt(pool.gates, std::move(gates.bytes), gates.lead);
  const auto draw = [&, normal = std::normal_distribution<float>()]() mutable {
    return normal(random_);
  };
  if (own.has_pool_bias)
    std::ranges::generate(allocate(pool.bias, size_t{1} * own.ratio * row), draw);

  const std::vector<int>& lengths = shape_.q_lens;
  pool.batch = static_cast<int>(lengths.size());
  if (std::ranges::min(lengths) != std::ranges::max(lengths)) {
    const std::span offsets = allocate(pool.q_offsets, pool.batch + 1);
    offsets[0] = 0;
    std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  }
  pool.states = pool.batch + 1;
  pool.ring = (pool.overlap + 1) * own.ratio + own.drafts;
  const int64_t stride = int64_t{pool.ring} * 2 * row + (shape_.layout == Layout::kPacked ? 0 : 12);
  if (shape_.layout != Layout::kPacked) pool.state_stride = stride;
  const std::span state = allocate(pool.state, pool.states * stride);
  const std::span indices = allocate(pool.state_indices, pool.batch);
  for (int request = 0; request < pool.batch; ++request) {
    indices[request] = pool.batch - request;
    // Rows that no position has reached yet stay poison.
    const int rows = std::min(shape_.first_positions[request], pool.ring);
    std::ranges::generate(state.subspan(indices[request] * stride, rows * 2 * row), draw);
    moved_bytes_ += 2.0 * sizeof(float) * row * std::min(lengths[request], pool.ring);
  }
  first_states_[index].assign(state.begin(), state.end());
}

void PrepareCase::add_cache(size_t index) {
  const TransformShape& own = shape_.transforms[index];
  mla_cache& cache = caches[index] = MLA_CACHE_INIT;
  cache.format = own.cache_format;
  cache.encoding = own.encoding;
  cache.page_size = 16;
  cache.num_pages = args.tokens / cache.page_size + 2;
  cache.kv_heads = own.heads;
  cache.d_qk = own.width;
  const size_t token_bytes = size_t{1} * own.heads *
                             reference::row_elements(cache.format, own.width) *
                             (reference::is_16_bit(cache.format) ? 2 : 1);
  const size_t lead = shape_.layout == Layout::kMisaligned ? alignment_of(cache.format) : 0;
  std::vector<int> slots(cache.num_pages * cache.page_size);
  adopt(cache.data, poison(lead + slots.size() * token_bytes), lead, Role::kResult);
  if (cache.format == MLA_FORMAT_E4M3 || cache.format == MLA_FORMAT_E5M2)
    allocate(cache.scale, 1)[0] = Draw::kScale;
  std::iota(slots.begin(), slots.end(), 0);
  std::ranges::shuffle(slots, random_);
  slots.resize(args.tokens);
  add_integers(transforms[index].slots, transforms[index].slots_64, slots);
  moved_bytes_ += 1.0 * static_cast<double>(token_bytes * args.tokens) / own.ratio;
}

void PrepareCase::add_out(size_t index) {
  const TransformShape& own = shape_.transforms[index];
  mla_transform& t = transforms[index];
  const auto tokens = static_cast<int>(args.tokens);
  t.out_format = own.out_format;
  t.out_encoding = own.encoding;
  const mla_format format = own.out_format != 0 ? own.out_format : own.format;
  const int elements = format == MLA_FORMAT_E2M1 ? own.width / 2 : own.width;
  Strided out(format, shape_.layout, {1, tokens, own.heads}, elements);
  out.declared[0] = 0;
  adopt(t.out, t.out_strides, std::move(out), Role::kResult);
  moved_bytes_ += 1.0 * tokens * own.heads * elements * alignment_of(format);

  if (own.has_head_weights || own.scales == Scales::kFolded) {
    add_values(t.head_weights, own.format, tokens * own.heads, 1, 0);
    t.head_factor = 0.011F;
    allocate(t.folded, size_t{1} * tokens * own.heads);
  }
  t.group_size = own.group_size;
  t.scale_format = own.scale_format;
  if (alignment_of(format) > 1 || own.scales == Scales::kFolded) return;
  const int groups = own.width / (own.group_size != 0 ? own.group_size : 128);
  const int64_t words = own.scale_format == MLA_FORMAT_E8M0 ? (groups + 3) / 4 : groups;
  if (own.scales == Scales::kTokensAdjacent) t.scale_strides = {1, words * tokens, tokens};
  adopt(t.scales, poison(sizeof(float) * words * tokens * own.heads), 0, Role::kResult);
  moved_bytes_ += static_cast<double>(sizeof(float) * words * tokens * own.heads);
}

void PrepareCase::check_state(size_t index, Accuracy& accuracy) {
  std::vector<float> expected = first_states_[index];
  Transformer(args, bound(index)).save(expected.data());
  if (!std::ranges::equal(std::as_bytes(std::span(expected)), view<std::byte>(pools[index].state)))
    accuracy.mistake = fmt::format("transform {} left the wrong state", index);
}

Accuracy PrepareCase::measure(int max_rows) {
  Accuracy accuracy{.out_limit = 1e-5, .has_lse = false};
  for (size_t index = 0; index < shape_.transforms.size(); ++index) {
    mla_transform t = bound(index);
    mla_pool first_pool = pools[index];
    first_pool.state = first_states_[index].data();
    if (t.pool != nullptr) {
      check_state(index, accuracy);
      t.pool = &first_pool;
    }
    const Transformer transformer(args, t);
    // Each row that should be appended is written to both of these, which must then be the same.
    std::vector<std::byte> changed;
    if (t.cache != nullptr)
      std::ranges::copy(view<std::byte>(caches[index].data), std::back_inserter(changed));
    std::vector<std::byte> fresh = poison(changed.size());
    const size_t lead =
        shape_.layout == Layout::kMisaligned ? alignment_of(caches[index].format) : 0;

    const auto rows = static_cast<int>(args.tokens * t.heads);
    // An odd step meets the last tokens of groups, whose sizes are mostly powers of two.
    const int step = (rows - 1) / max_rows | 1;
    for (int row = 0; row < rows; row += step) {
      const int token = row / t.heads;
      const int head = row % t.heads;
      const std::optional<Transformer::Row> computed = transformer.compute(token, head);
      if (!computed && t.cache != nullptr) continue;
      const Transformer::Row zeros(t.width);
      const Transformer::Row& exact = computed ? *computed : zeros;
      const Transformer::Row excess =
          excess_errors(transformer, transformer.stored(token, head), exact);
      accuracy.take(relative_error(excess, zeros, exact), token);
      for (std::vector<std::byte>* copy : {&changed, &fresh}) {
        if (t.cache != nullptr) transformer.append(copy->data() + lead, token, head, exact);
      }
      if (t.folded == nullptr) continue;
      const double weight =
          computed ? transformer.head_weight(token, head) * transformer.folded_scale(token, head)
                   : 0;
      if (!(std::abs(t.folded[row] - weight) <= 1e-6 * std::abs(weight)))
        accuracy.mistake = fmt::format("transform {} has the wrong weight for row {}", index, row);
    }
    if (step == 1 && changed != fresh)
      accuracy.mistake = fmt::format("transform {} wrote outside its slots", index);
  }
  return accuracy;
}

}  // namespace mla::harness
