// One validated mla_merge, and its arithmetic on eight columns of a row. A state is an attention
// output with its LSE.
#pragma once

#include <cfloat>

#include "kernels/common/attention/queries.hpp"
#include "kernels/common/attention/softmax.hpp"
#include "kernels/common/numeric/store.hpp"
#include "src/runtime/device.hpp"

namespace mla {

inline constexpr int kMaxInputs = 32;

// `count` states, which are out_step and lse_step bytes apart.
struct States {
  Tensor out;
  Tensor lse;
  int64_t out_step = 0;
  int64_t lse_step = 0;
  int count = 1;
  Code code = Code::kBf16;
};

struct StateMerge {
  RowOrder rows;
  int d_v = 0;
  Divisor row_chunks;
  bool aligned = false;  // every row is whole, aligned chunks
  bool empty_lse_is_positive = false;
  Rounding rounding = Rounding::kNearestEven;
  const float* sinks = nullptr;
  States result;  // its lse.data is null if not wanted

  // These four serve the merge inside an attention call. Its one input also has max logits, in the
  // layout of its LSE. If the call is ragged, tokens that belong to no request are left unchanged.
  Queries queries;
  int batch = 0;
  const char* input_max = nullptr;
  Tensor max_logits;
  // Each state is already scaled by the sinks, as if it were the only state. A row that has keys in
  // only one state then passes through with no second rounding.
  bool states_have_sinks = false;

  int input_count = 0;
  States inputs[kMaxInputs];
};

// A row is read whole before any of it is written, so that the result can replace a state.
class MergedRow {
 public:
  MLA_INLINE MergedRow(const StateMerge& m, int row)
      : m_(m),
        at_(m.rows.locate(row)),
        exists_(row < m.rows.count && (m.queries.offsets == nullptr ||
                                       m.queries.owner_of(m.rows.token(row), m.batch) >= 0)) {}

  MLA_INLINE bool exists() const { return exists_; }

  // Merges and writes the columns from `col`. They depend on no other column.
  MLA_INLINE void merge(int col) {
    softmax_ = {};
    Values out{};
    for (int input = 0; input < m_.input_count; ++input) {
      const States& states = m_.inputs[input];
      for (int64_t index = 0; index < states.count; ++index) {
        const float lse =
            *reinterpret_cast<const float*>(states.lse.row(at_) + index * states.lse_step);
        add(lse, load(states.out.row(at_) + index * states.out_step, states.code, col), out);
      }
    }
    store(col, scaled(out, softmax_.finish(sink_logit(m_.sinks, at_.head)).normalizer));
  }

  // Writes the row's LSE and max logit. All of its columns must have been merged first.
  MLA_INLINE void store_statistics() const {
    if (m_.result.lse.data != nullptr)
      *reinterpret_cast<float*>(m_.result.lse.row(at_)) =
          reported_lse(softmax_.lse(), m_.empty_lse_is_positive);
    if (m_.max_logits.data == nullptr) return;
    const States& states = m_.inputs[0];
    const char* first = m_.input_max + (states.lse.row(at_) - states.lse.data);
    float top = -kInfinity;
    for (int64_t index = 0; index < states.count; ++index)
      top = fmaxf(top, *reinterpret_cast<const float*>(first + index * states.lse_step));
    *reinterpret_cast<float*>(m_.max_logits.row(at_)) = top;
  }

 private:
  MLA_INLINE void add(float lse, const Values& values, Values& out) {
    if (fabsf(lse) == kInfinity) return;
    const float kept = softmax_.raise_max(lse);
    const float weight = softmax_.add(lse);
    float factor = weight;
    if (m_.states_have_sinks) {
      const float left = sink_factor(sink_logit(m_.sinks, at_.head), lse * kLog2e);
      factor = left < FLT_MIN ? 0.0F : weight / left;
    }
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) out.at[i] = out.at[i] * kept + factor * values.at[i];
  }

  MLA_INLINE Values load(const char* row, Code code, int col) const {
    if (m_.aligned && code == Code::kFloat)
      return *reinterpret_cast<const Values*>(row + col * sizeof(float));
    if (m_.aligned) {
      const Chunk codes = load_codes(row + ptrdiff_t{col} * kValueBytes, 16);
      return code == Code::kBf16 ? decode(codes, Code::kBf16, {}) : decode(codes, Code::kFp16, {});
    }
    Values values{};
    MLA_UNROLL
    for (int i = 0; i < kChunkValues; ++i) {
      if (col + i < m_.d_v) values.at[i] = read_plain(row, col + i, code);
    }
    return values;
  }

  MLA_INLINE void store(int col, Values values) const {
    char* row = m_.result.out.row(at_);
    if (m_.result.code == Code::kFloat) {
      MLA_UNROLL
      for (int i = 0; i < kChunkValues; ++i) {
        if (col + i < m_.d_v) reinterpret_cast<float*>(row)[col + i] = values.at[i];
      }
    } else if (m_.result.code == Code::kBf16) {
      store_output<Bf16>(m_, row, col, values);
    } else {
      store_output<Fp16>(m_, row, col, values);
    }
  }

  const StateMerge& m_;
  RowIndex at_;
  bool exists_;
  BasicSoftmax<true> softmax_;
};

namespace cpu {
void merge_states(const StateMerge& m, Device& device, void* stream);
}

namespace gpu {
// Returns why the device cannot run merge_states(), or "".
std::string load_states(Device& device);
void merge_states(const StateMerge& m, Device& device, void* stream);
}  // namespace gpu

}  // namespace mla
