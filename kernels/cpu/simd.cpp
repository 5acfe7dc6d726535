// Compiled once for each instruction set; MLA_SIMD names the table that it defines.
#include "kernels/common/numbers.hpp"
#include "kernels/cpu/vectors.hpp"

namespace mla::cpu {
namespace {

// 2^x for x <= 0, to 2e-7. Below -100 it gives 0, which keeps slow subnormals out of the products.
Floats exp2(Floats x) {
  constexpr float kRounder = 12582912.0F + 127.0F;  // leaves a biased exponent in the low bits
  const Floats shifted = x + kRounder;
  const Floats f = (x - (shifted - kRounder)) * kLn2;
  const Floats series =
      1.0F +
      f * (1.0F +
           f * (1.0F / 2 + f * (1.0F / 6 + f * (1.0F / 24 + f * (1.0F / 120 + f * (1.0F / 720))))));
  const Ints exponent = (reinterpret_cast<Ints>(shifted) & 0xff) << 23;
  return x < -100.0F ? Floats{} : series * reinterpret_cast<Floats>(exponent);
}

template <class T>
void widen(const uint16_t* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = T::decode(from[i]);
}

void widen_minifloat(Minifloat format, const uint8_t* __restrict from, float scale, float* to,
                     int count) {
  if (format.bits == 8) {
    for (int i = 0; i < count; ++i) to[i] = format.decode(from[i]) * scale;
    return;
  }
  for (int i = 0; i < count / 2; ++i) {
    to[2 * i] = format.decode(from[i] & 0xfU) * scale;
    to[2 * i + 1] = format.decode(from[i] >> 4) * scale;
  }
}

// Narrower vectors fill the registers with one panel.
constexpr int kPanels = kVectors == 1 ? kMostPanels : 1;

constexpr auto kAddTerm = [](Floats sum, float value, Floats factors) {
  return sum + value * factors;
};

void score(Panel* panels, int count, const FloatTile& tile, Extent extent, Prefetcher& ahead) {
  const auto* keys = reinterpret_cast<const float*>(tile.rows);
  multiply<false, kPanels>(Matrix<float, FloatTile::kStride, 1>{keys, extent.keys, extent.depth},
                           in_panels(panels->q), in_panels(panels->scores), count, ahead, kAddTerm);
}

void shrink(Panel& panel, Extent extent) {
  for (int v = 0; v < kVectors; ++v) {
    const Floats factors = part(panel.factors, v);
    bool has_risen = false;
    for (int lane = 0; lane < kLanes; ++lane) has_risen |= factors[lane] != 1;
    for (int col = 0; has_risen && col < extent.value_cols; ++col)
      part(panel.out[col], v) *= factors;
  }
}

void accumulate(Panel* panels, int count, const FloatTile& tile, Extent extent, Prefetcher& ahead) {
  const auto* values = reinterpret_cast<const float*>(tile.rows) + extent.value_col;
  for (int i = 0; i < count; ++i) shrink(panels[i], extent);
  multiply<true, kPanels>(
      Matrix<float, 1, FloatTile::kStride>{values, extent.value_cols, extent.keys},
      in_panels(panels->scores), in_panels(panels->out), count, ahead, kAddTerm);
}

void read_row(const Panel& panel, int row, float factor, Extent extent, float* to) {
  for (int col = 0; col < extent.value_cols; ++col) to[col] = panel.out[col].rows[row] * factor;
}

void softmax(Panel& panel, float scale, Extent extent) {
  for (int v = 0; v < kVectors; ++v) {
    Floats top = part(panel.max, v);
    for (int key = 0; key < extent.keys; ++key) {
      const Floats logit = part(panel.scores[key], v) *= scale;
      top = logit > top ? logit : top;
    }
    const Floats origin = top == -kInfinity ? Floats{} : top;
    const Floats factor = exp2(part(panel.max, v) - origin);
    Floats total{};
    for (int key = 0; key < extent.keys; ++key) {
      total += part(panel.scores[key], v) = exp2(part(panel.scores[key], v) - origin);
    }
    part(panel.max, v) = top;
    part(panel.factors, v) = factor;
    for (int lane = 0; lane < kLanes; ++lane) {
      double& sum = panel.sum[v * kLanes + lane];
      sum = sum * factor[lane] + total[lane];
    }
  }
}

}  // namespace

constinit const Simd MLA_SIMD{widen<Bf16>,
                              widen<Fp16>,
                              widen_minifloat,
                              softmax,
                              {kPanels, 1, nullptr, score, accumulate, read_row}};

}  // namespace mla::cpu
