#include "src/harness/accuracy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <string_view>
#include <thread>

namespace mla::harness {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Limits {
  double out;
  double lse_absolute;
  double lse_relative;
};

constexpr Limits kBf16Limits{4e-3, 1e-4, 1e-5};
constexpr Limits kFp16Limits{6e-4, 1e-4, 1e-5};
constexpr Limits kFp32Limits{1e-4, 1e-4, 1e-5};
// The FP8 tensor cores cut each of a score's 576 products to about 14 bits of the running sum. If
// the products all have one sign, that comes to nearly 1%.
constexpr Limits kFp8ProductLimits{1e-2, 1e-2, 1e-2};
constexpr Limits kInt16ProductLimits{kFp16Limits.out, 2e-3, 0};

Limits limits_of(mla_format out_format) {
  if (out_format == MLA_FORMAT_FP32) return kFp32Limits;
  return out_format == MLA_FORMAT_BF16 ? kBf16Limits : kFp16Limits;
}

Limits limits_of(const HostCase& results, mla_format out_format) {
  if (results.args.products == MLA_PRODUCTS_FP8 && results.args.q_format == MLA_FORMAT_E4M3 &&
      results.cache.format == MLA_FORMAT_E4M3 &&
      std::string_view(results.computed_by) == "hopper_quantized")
    return kFp8ProductLimits;
  const Limits own = limits_of(out_format);
  if (results.args.products != MLA_PRODUCTS_INT16 ||
      !std::string_view(results.computed_by).starts_with("cpu"))
    return own;
  return {std::max(own.out, kInt16ProductLimits.out), kInt16ProductLimits.lse_absolute,
          own.lse_relative};
}

struct Row {
  reference::Query query;
  bool sampled;
  double error_squared = 0;
  double norm_squared = 0;
  double lse_error = 0;
  bool lse_passed = true;
};

void compare(Row& row, const reference::Result& got, const reference::Result& expected,
             const Limits& limits) {
  for (size_t col = 0; col < got.out.size(); ++col) {
    const double error = got.out[col] - expected.out[col];
    row.error_squared += error * error;
    row.norm_squared += expected.out[col] * expected.out[col];
  }
  if (expected.lse == -kInfinity && row.error_squared != 0) row.error_squared = kInfinity;
  for (const auto& [ours, wanted] :
       {std::pair(got.lse, expected.lse), std::pair(got.max_logit, expected.max_logit)}) {
    if (ours == wanted) continue;
    const double error = std::isfinite(ours - wanted) ? std::abs(ours - wanted) : kInfinity;
    row.lse_error = std::max(row.lse_error, error);
    row.lse_passed = row.lse_passed && error < kInfinity &&
                     error <= limits.lse_absolute + limits.lse_relative * std::abs(wanted);
  }
}

// Runs `work` here and on this caller's share of the other cores.
void on_spare_cores(const std::function<void()>& work) {
  static std::atomic<unsigned> callers = 0;
  const unsigned share = std::clamp(std::thread::hardware_concurrency() / ++callers, 1U, 32U);
  std::vector<std::jthread> others(share - 1);
  for (std::jthread& other : others) other = std::jthread(work);
  work();
  --callers;
}

std::vector<Row> list_rows(const reference::Attention& call, int max_rows) {
  std::vector<Row> rows;
  for (int request = 0; request < call.batch(); ++request) {
    const int count = call.q_len(request) * call.heads();
    // The phase moves with the request and the token, so that a large call covers every head.
    const int step = (count - 1) / max_rows + 1;
    for (int row = 0; row < count; ++row) {
      rows.push_back({{request, row / call.heads(), row % call.heads()},
                      (row + request + row / step) % step == 0});
    }
  }
  return rows;
}

}  // namespace

void Accuracy::take(double error, int request) {
  if (std::isnan(error)) error = kInfinity;
  if (error <= out_error) return;
  out_error = error;
  worst_request = request;
}

std::string Accuracy::describe() const {
  if (!mistake.empty()) return mistake;
  return fmt::format("output error {:.2e} (limit {:.0e}{}){}", out_error, out_limit,
                     out_error <= out_limit ? "" : fmt::format(", request {}", worst_request),
                     has_lse ? fmt::format(", LSE error {:.1e}{}", lse_error,
                                           lse_passed ? "" : " (over the limit)")
                             : "");
}

double output_limit(mla_format format) { return limits_of(format).out; }

double relative_error(std::span<const double> got, std::span<const double> expected,
                      std::span<const double> scale) {
  double errors = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isfinite(scale[i])) norm += scale[i] * scale[i];
    if (got[i] != expected[i] && !(std::isnan(got[i]) && std::isnan(expected[i])))
      errors += (got[i] - expected[i]) * (got[i] - expected[i]);
  }
  if (std::isnan(errors)) return kInfinity;
  return errors == 0 ? 0 : std::sqrt(errors / norm);
}

Accuracy measure(HostCase& results, const Expected& expected, int max_rows,
                 const std::function<bool(reference::Query)>& spared) {
  const reference::Attention call = results.reference();
  const Limits limits = limits_of(results, call.format());
  const bool has_lse = !results.bytes(Array::kLse).empty();
  const bool has_max = !results.bytes(Array::kMaxLogits).empty();
  std::vector<Row> rows = list_rows(call, max_rows);
  if (spared) std::erase_if(rows, [&](const Row& row) { return spared(row.query); });
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < rows.size(); index = next++) {
      Row& row = rows[index];
      reference::Result got = call.stored(row.query);
      reference::Result wanted = row.sampled ? expected(row.query) : got;
      if (!has_lse) got.lse = wanted.lse = std::isnan(wanted.lse) ? 0 : wanted.lse;
      if (!has_max) got.max_logit = wanted.max_logit = 0;
      compare(row, got, wanted, limits);
      if (!row.sampled) row.norm_squared = 0;
    }
  };
  on_spare_cores(work);

  Accuracy accuracy;
  accuracy.out_limit = limits.out;
  std::vector<double> errors(call.batch());
  std::vector<double> norms(call.batch());
  for (const Row& row : rows) {
    errors[row.query.request] += row.error_squared;
    norms[row.query.request] += row.norm_squared;
    accuracy.lse_error = std::max(accuracy.lse_error, row.lse_error);
    accuracy.lse_passed = accuracy.lse_passed && row.lse_passed;
  }
  for (int request = 0; request < call.batch(); ++request)
    accuracy.take(errors[request] == 0 ? 0 : std::sqrt(errors[request] / norms[request]), request);
  return accuracy;
}

Accuracy measure(HostCase& results, int max_rows) {
  const reference::Attention call = results.reference();
  return measure(results, [&](reference::Query query) { return call.compute(query); }, max_rows);
}

bool is_only_written_in_rows(HostCase& results) {
  const reference::Attention call = results.reference();
  int64_t rows = 0;
  for (int request = 0; request < call.batch(); ++request)
    rows += int64_t{call.q_len(request)} * call.heads();
  const auto written = [&]<class Word>(Array array, Word poison) {
    const std::span words = results.view<Word>(array);
    return std::ssize(words) - std::ranges::count(words, poison);
  };
  const int64_t values = call.format() == MLA_FORMAT_FP32
                             ? written(Array::kOut, UINT32_MAX)
                             : written(Array::kOut, uint16_t{UINT16_MAX});
  return values <= rows * call.d_v() && written(Array::kLse, UINT32_MAX) <= rows &&
         written(Array::kMaxLogits, UINT32_MAX) <= rows;
}

}  // namespace mla::harness
