#include "src/reference/prepare.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <tuple>

namespace mla::reference {
namespace {

constexpr int64_t kMostPositions = 1 << 30;

template <class T>
void fill_default(T& field, std::type_identity_t<T> value) {
  if (field == 0) field = value;
}

}  // namespace

Transformer::Transformer(const mla_prepare_args& args, const mla_transform& transform)
    : args_(args), t_(transform) {
  fill_default(args_.cos_sin_format, MLA_FORMAT_FP32);
  fill_default(t_.heads, 1);
  fill_default(t_.ratio, 1);
  fill_default(t_.format, MLA_FORMAT_BF16);
  for (mla_format* format : {&t_.weight_format, &t_.out_format, &t_.head_weight_format})
    fill_default(*format, t_.format);
  fill_default(t_.norm_width, t_.width);
  fill_default(t_.epsilon, 1e-6F);
  fill_default(t_.group_size, 128);
  fill_default(t_.head_factor, 1);
  fill_default(t_.head_weights_stride, t_.heads);
}

int64_t Transformer::position(int token) const {
  return args_.positions != nullptr ? args_.positions[token] : args_.positions_64[token];
}

int64_t Transformer::slot(int token) const {
  return t_.slots != nullptr ? t_.slots[token] : t_.slots_64[token];
}

std::optional<Transformer::Owner> Transformer::owner(int token) const {
  const mla_pool& pool = *t_.pool;
  for (int request = 0; request < pool.batch; ++request) {
    const auto offset = [&](int index) {
      return pool.q_offsets != nullptr ? pool.q_offsets[index] : args_.tokens / pool.batch * index;
    };
    const int64_t first = offset(request);
    if (first < 0 || first > token || offset(request + 1) <= token ||
        offset(request + 1) > args_.tokens)
      continue;
    const int index = pool.state_indices[request];
    const int64_t start = position(static_cast<int>(first));
    if (index < 0 || index >= pool.states || start < 0 || position(token) >= kMostPositions ||
        position(token) != start + token - first)
      return {};
    const int64_t packed = int64_t{pool.ring} * 2 * pool_row();
    return Owner{index * (pool.state_stride != 0 ? pool.state_stride : packed),
                 static_cast<int>(first)};
  }
  return {};
}

double Transformer::pool_input(int token, int col, bool is_gate) const {
  const int64_t row =
      is_gate ? offset_of({0, t_.pool->gates_stride, 0}, 0, 1, pool_row(), 0, token, 0)
              : offset_of({0, t_.strides.token, t_.strides.head}, 0, 1, pool_row(), 0, token, 0);
  return read_plain(t_.format, is_gate ? t_.pool->gates : t_.values, row + col);
}

int64_t Transformer::saved_offset(const Owner& owner, int64_t position, int col,
                                  bool is_gate) const {
  return owner.state + (position % t_.pool->ring * 2 + (is_gate ? 1 : 0)) * pool_row() + col;
}

void Transformer::save(float* state) const {
  for (int token = 0; token < args_.tokens; ++token) {
    const std::optional<Owner> own = owner(token);
    for (int col = 0; own && col < pool_row(); ++col) {
      for (const bool is_gate : {false, true})
        state[saved_offset(*own, position(token), col, is_gate)] =
            static_cast<float>(pool_input(token, col, is_gate));
    }
  }
}

Transformer::Row Transformer::pool(int token, const Owner& owner) const {
  const mla_pool& pool = *t_.pool;
  const int64_t last = position(token);
  const int64_t group_start = last + 1 - t_.ratio;
  Row row(t_.width);
  for (int col = 0; col < t_.width; ++col) {
    Row values;
    Row gates;
    for (int64_t at = std::max<int64_t>(group_start - pool.overlap * t_.ratio, 0); at <= last;
         ++at) {
      const int own_col = col + (pool.overlap != 0 && at >= group_start ? t_.width : 0);
      const auto own_token = static_cast<int>(token - (last - at));
      const auto read = [&](bool is_gate) {
        return own_token >= owner.first_token
                   ? pool_input(own_token, own_col, is_gate)
                   : pool.state[saved_offset(owner, at, own_col, is_gate)];
      };
      values.push_back(read(false));
      gates.push_back(read(true) +
                      (pool.bias != nullptr ? pool.bias[at % t_.ratio * pool_row() + own_col] : 0));
    }
    const double largest = std::ranges::max(gates);
    for (double& gate : gates) gate = std::exp(gate - largest);
    row[col] = std::transform_reduce(gates.begin(), gates.end(), values.begin(), 0.0) /
               std::reduce(gates.begin(), gates.end());
  }
  return row;
}

void Transformer::normalize(Row& row) const {
  const std::span part(row.data(), t_.norm_width);
  const double mean =
      t_.norm == MLA_NORM_LAYER ? std::reduce(part.begin(), part.end()) / t_.norm_width : 0;
  for (double& value : part) value -= mean;
  const double deviation =
      std::sqrt(std::transform_reduce(part.begin(), part.end(), part.begin(), 0.0) / t_.norm_width +
                t_.epsilon);
  for (int col = 0; col < t_.norm_width; ++col) {
    row[col] /= deviation;
    if (t_.norm_weight != nullptr) row[col] *= read_plain(t_.weight_format, t_.norm_weight, col);
    if (t_.norm_bias != nullptr) row[col] += read_plain(t_.weight_format, t_.norm_bias, col);
  }
}

void Transformer::turn(Row& row, int64_t position) const {
  const int pairs = args_.d_rope / 2;
  double* part = &row[t_.turn == MLA_TURN_FIRST ? 0 : t_.width - args_.d_rope];
  const bool halves = t_.pairing == MLA_ROPE_HALVES;
  for (int pair = 0; pair < pairs; ++pair) {
    const auto table = [&](int half) {
      return read_plain(args_.cos_sin_format, args_.cos_sin, (2 * position + half) * pairs + pair);
    };
    const double cos = table(0);
    const double sin = t_.inverse != 0 ? -table(1) : table(1);
    double& x = part[halves ? pair : 2 * pair];
    double& y = part[halves ? pair + pairs : 2 * pair + 1];
    std::tie(x, y) = std::pair(x * cos - y * sin, y * cos + x * sin);
  }
}

Transformer::Row Transformer::hadamard(const Row& row) const {
  const int size = t_.hadamard;
  Row result(row.size());
  for (int col = 0; col < t_.width; ++col) {
    for (int other = 0; other < size; ++other) {
      const int sign = std::popcount<unsigned>(col & other) % 2 != 0 ? -1 : 1;
      result[col] += sign * row[col / size * size + other] / std::sqrt(size);
    }
  }
  return result;
}

std::optional<Transformer::Row> Transformer::compute(int token, int head) const {
  const bool turns = t_.turn != MLA_TURN_NONE;
  const int64_t last = turns || t_.ratio > 1 ? position(token) : 0;
  const int64_t first = last + 1 - t_.ratio;
  if (last < 0 || last >= kMostPositions || first % t_.ratio != 0 ||
      (turns && first >= args_.max_positions))
    return {};
  if (t_.cache != nullptr &&
      (slot(token) < 0 || slot(token) >= t_.cache->num_pages * t_.cache->page_size))
    return {};

  Row row(t_.width);
  if (t_.pool != nullptr) {
    const std::optional<Owner> own = owner(token);
    if (!own) return {};
    row = pool(token, *own);
  } else {
    const int64_t start =
        offset_of({0, t_.strides.token, t_.strides.head}, 0, t_.heads, t_.width, 0, token, head);
    for (int col = 0; col < t_.width; ++col)
      row[col] = read_plain(t_.format, t_.values, start + col);
  }
  if (t_.norm != MLA_NORM_NONE) normalize(row);
  if (turns) turn(row, first);
  return t_.hadamard != 0 ? hadamard(row) : row;
}

Transformer::Row Transformer::rounded(const Row& row) const {
  Row result = row;
  if (t_.cache != nullptr) {
    // One page that any format can have.
    mla_cache scratch = *t_.cache;
    scratch.page_size = 16;
    scratch.kv_heads = 1;
    scratch.strides = {};
    scratch.rope = nullptr;
    std::vector<float> bytes(scratch.page_size * row.size());
    scratch.data = bytes.data();
    const Cache cache(scratch, t_.amax_floor);
    cache.write(0, 0, 0, row);
    cache.read(0, 0, 0, result);
    return result;
  }
  const Codebook& codes = Codebook::of(t_.out_format, t_.out_encoding);
  const int size = is_quantized() ? t_.group_size : t_.width;
  for (int first = 0; first < t_.width; first += size) {
    const std::span group(&result[first], size);
    const double scale =
        is_quantized() ? power_of_two_scale(group, codes.largest(), t_.amax_floor) : 1;
    for (double& value : group) {
      float code = 0;
      codes.write(&code, 0, value / scale);
      value = codes.read(&code, 0) * scale;
    }
  }
  return result;
}

double Transformer::head_weight(int token, int head) const {
  return read_plain(t_.head_weight_format, t_.head_weights, token * t_.head_weights_stride + head) *
         t_.head_factor;
}

double Transformer::folded_scale(int token, int head) const {
  if (!is_quantized() || t_.scales != nullptr) return 1;
  const double ratio = t_.folded[int64_t{token} * t_.heads + head] / head_weight(token, head);
  return ratio > 0 ? std::exp2(std::round(std::log2(ratio))) : 0;
}

double Transformer::stored_scale(int token, int head, int group) const {
  if (t_.scales == nullptr) return folded_scale(token, head);
  const int each = t_.scale_format == MLA_FORMAT_E8M0 ? 4 : 1;
  const int words = (t_.width / t_.group_size + each - 1) / each;
  const auto [token_stride, head_stride, word_stride] = t_.scale_strides;
  const int64_t word = offset_of({token_stride, head_stride, word_stride}, t_.heads, words, 1,
                                 token, head, group / each);
  if (each == 1) return static_cast<const float*>(t_.scales)[word];
  return e8m0_value(static_cast<const uint8_t*>(t_.scales)[4 * word + group % 4]);
}

Transformer::Row Transformer::stored(int token, int head) const {
  Row row(t_.width);
  if (t_.cache != nullptr) {
    const std::lldiv_t place = std::lldiv(slot(token), t_.cache->page_size);
    Cache(*t_.cache).read(static_cast<int>(place.quot), static_cast<int>(place.rem), head, row);
    return row;
  }
  const int each = t_.out_format == MLA_FORMAT_E2M1 ? 2 : 1;
  const int64_t first = each * offset_of({0, t_.out_strides.token, t_.out_strides.head}, 0,
                                         t_.heads, t_.width / each, 0, token, head);
  const Codebook& codes = Codebook::of(t_.out_format, t_.out_encoding);
  for (int col = 0; col < t_.width; ++col)
    row[col] = codes.read(t_.out, first + col) * stored_scale(token, head, col / t_.group_size);
  return row;
}

void Transformer::append(void* cache_data, int token, int head, const Row& row) const {
  mla_cache copy = *t_.cache;
  copy.data = cache_data;
  const std::lldiv_t place = std::lldiv(slot(token), copy.page_size);
  Cache(copy, t_.amax_floor)
      .write(static_cast<int>(place.quot), static_cast<int>(place.rem), head, row);
}

}  // namespace mla::reference
