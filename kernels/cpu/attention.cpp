// Attention on the CPU. A thread is a worker: it widens a tile of keys to floats once, and takes
// each panel of its query rows through it. Its buffers are a piece of the caller's workspace.
#include <algorithm>
#include <array>
#include <new>

#include "kernels/common/coded_row.hpp"
#include "kernels/common/walker.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd.hpp"
#include "src/runtime/cpu_device.hpp"

namespace mla::cpu {
namespace {

constexpr int kPanels = 8;
constexpr int kKeys = 32;
static_assert(kKeys % Simd::kBlock == 0 && kMaxDv % Simd::kBlock == 0, "products go by blocks");

struct Panel {
  Column q[kMaxDqk];
  Column out[kMaxDv];
  Column max;
  Column sum;
  RowView views[kPanelRows];
};

struct Buffers {
  Panel panels[kPanels];
  Column scores[kKeys];
  float keys[kKeys][kMaxDqk];
  uint32_t present;  // a bit for each key
};
static_assert(kTileKeys % kKeys == 0 && kKeys <= 32, "keys go by whole parts of a tile");

class SegmentAttention {
 public:
  SegmentAttention(const Launch& launch, const Simd& simd, const Segment& segment, Buffers& buffers)
      : p_(launch.problem),
        s_(launch.schedule),
        simd_(simd),
        segment_(segment),
        buffers_(buffers),
        panels_(ceil_div(segment.block.rows, kPanelRows)),
        out_cols_(round_up(p_.d_v, Simd::kBlock)),
        value_col_(p_.has_cache() ? 0 : kSeparateCols) {}

  void run() {
    for (int panel = 0; panel < panels_; ++panel) start(panel);
    for (int source = 0; source < kSources; ++source) {
      const KeyRun& run = segment_.runs[source];
      for (int key = run.begin; key < run.end; key += kKeys) {
        const KeyRun keys = segment_.from(p_, run, key);
        if (keys.empty()) continue;
        load_keys(p_.sources[source], keys);
        for (int panel = 0; panel < panels_; ++panel) attend(panel, keys.begin);
      }
    }
    for (int row = 0; row < segment_.block.rows; ++row) store(row);
  }

 private:
  // Goes by stretches of one code and one scale.
  void widen(const CodedTensor& tensor, RowIndex at, float* to) const {
    const CodedRow row(tensor, at);
    for (int col = 0, count = 0; col < p_.d_qk; col += count) {
      const Code code = row.code(col);
      count = (col < tensor.split ? tensor.split : p_.d_qk) - col;
      if (row.is_scaled(col)) {
        count = lesser(count, 1 << tensor.coding.group_log2);
        simd_.widen_minifloat(tensor.coding.minifloat(code),
                              reinterpret_cast<const uint8_t*>(row.column(col)), row.scale(col),
                              to + col, count);
      } else {
        const auto convert = code == Code::kBf16 ? simd_.widen_bf16 : simd_.widen_fp16;
        convert(reinterpret_cast<const uint16_t*>(row.column(col)), to + col, count);
      }
    }
  }

  void start(int index) {
    Panel& panel = buffers_.panels[index];
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const int row = index * kPanelRows + lane;
      std::array<float, kMaxDqk> query{};
      if (row < segment_.block.rows) widen(p_.q, segment_.block.locate(p_, row), query.data());
      for (int col = 0; col < p_.d_qk; ++col) panel.q[col].rows[lane] = query[col];
      panel.views[lane] = segment_.view(p_, row);
    }
    std::fill_n(panel.out, out_cols_, Column{});
    std::fill_n(panel.max.rows, kPanelRows, -kInfinity);
    panel.sum = {};
  }

  void load_keys(const KeySource& source, const KeyRun& run) {
    const int head = p_.kv_repeats.quotient(segment_.block.kv_head);
    buffers_.present = 0;
    for (int key = 0; key < kKeys; ++key) {
      const KeySlot slot = source.locate(run, run.begin + key, p_.faults);
      float* row = buffers_.keys[key];
      std::fill(row + (slot.present() ? p_.d_qk : 0),
                row + greater(p_.d_qk, value_col_ + out_cols_), 0.0F);
      if (!slot.present()) continue;
      buffers_.present |= 1U << key;
      const RowIndex at{slot.page, slot.token, head};
      widen(source.rows, at, row);
      if (p_.has_cache()) continue;
      const auto convert = p_.format == Format::kBf16 ? simd_.widen_bf16 : simd_.widen_fp16;
      convert(reinterpret_cast<const uint16_t*>(p_.values.row(at)), row + value_col_, p_.d_v);
    }
  }

  void attend(int index, int first_key) {
    Panel& panel = buffers_.panels[index];
    std::array<uint32_t, kPanelRows> seen{};
    for (int lane = 0; lane < kPanelRows; ++lane)
      seen[lane] = static_cast<uint32_t>(panel.views[lane].seen(first_key)) & buffers_.present;
    if (std::ranges::count(seen, 0U) == kPanelRows) return;

    Column* scores = buffers_.scores;
    const auto* keys = reinterpret_cast<const float*>(buffers_.keys);
    std::fill_n(scores, kKeys, Column{});
    simd_.multiply_add(scores, kKeys, keys, kMaxDqk, 1, panel.q, p_.d_qk);
    for (int lane = 0; lane < kPanelRows; ++lane) mask(index, lane, first_key, seen[lane]);
    simd_.softmax(scores, kKeys, p_.bias.exists() ? 1.0F : p_.scale_log2, panel.max, panel.sum,
                  panel.out, out_cols_);
    simd_.multiply_add(panel.out, out_cols_, keys + value_col_, 1, kMaxDqk, scores, kKeys);
  }

  // With a bias, this also turns scores into logits.
  void mask(int index, int lane, int first_key, uint32_t seen) {
    if (seen == UINT32_MAX && !p_.bias.exists()) return;
    for (int key = 0; key < kKeys; ++key) {
      float& score = buffers_.scores[key].rows[lane];
      if ((seen >> key & 1U) == 0) {
        score = -kInfinity;
      } else if (p_.bias.exists()) {
        score = segment_.add_bias(p_, score * p_.scale_log2, index * kPanelRows + lane,
                                  first_key + key);
      }
    }
  }

  void store(int row) const {
    const Panel& panel = buffers_.panels[row / kPanelRows];
    const int lane = row % kPanelRows;
    const Softmax softmax{panel.max.rows[lane], panel.sum.rows[lane]};
    PartialRow whole{};
    auto& [out, lse2] =
        segment_.is_partial() ? *s_.partial<PartialRow>(segment_.partial_row + row) : whole;
    lse2 = softmax.lse2();
    const float normalizer = softmax.normalizer() * segment_.sink_factor(p_, row, lse2);
    for (int col = 0; col < p_.d_v; ++col) out[col] = panel.out[col].rows[lane] * normalizer;
    if (!segment_.is_partial()) store_row(p_, segment_.block.locate(p_, row), out);
    segment_.store_statistics(p_, s_, row, lse2, softmax.max);
  }

  const Problem& p_;
  const Schedule& s_;
  const Simd& simd_;
  const Segment& segment_;
  Buffers& buffers_;
  int panels_;
  int out_cols_;
  int value_col_;
};

Tiling tiling(const Problem& /*problem*/, const Device& device) {
  return {kPanels * kPanelRows, device.properties().compute_units, 1, 1, sizeof(PartialRow),
          sizeof(Buffers)};
}

template <const Simd& kSimd>
void attend(const Launch& launch) {
  thread_pool(launch.device).run(launch.schedule.workers, [&](int worker) {
    auto& buffers = *new (launch.scratch + worker * sizeof(Buffers)) Buffers;
    SegmentWalker walker(launch.problem, launch.schedule, worker);
    Segment segment;
    while (walker.next(launch.problem, launch.schedule, 0, segment)) {
      if (segment.block.rows > 0) SegmentAttention(launch, kSimd, segment, buffers).run();
    }
  });
}

template <const Simd& kSimd>
Kernel kernel(const char* name, const char* description, std::string (*load)(Device&)) {
  return {.name = name,
          .description = description,
          .platform = Platform::kCpu,
          .load = load,
          .declines = accepts_all,
          .tiling = tiling,
          .plan = plan,
          .attend = attend<kSimd>,
          .merge = merge};
}

}  // namespace

#ifdef __x86_64__
Kernel avx512_kernel() {
  return kernel<kAvx512Simd>("cpu_avx512", "threads and AVX-512", [](Device&) -> std::string {
    const bool supported = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    return supported ? "" : "this processor has no AVX-512";
  });
}

Kernel avx2_kernel() {
  return kernel<kAvx2Simd>("cpu_avx2", "threads and AVX2", [](Device&) -> std::string {
    const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    return supported ? "" : "this processor has no AVX2 with FMA";
  });
}
#endif

Kernel portable_kernel() {
  return kernel<kPortableSimd>("cpu_portable", "threads and 128-bit vectors; any processor",
                               [](Device&) { return std::string(); });
}

}  // namespace mla::cpu
