// What the GPU kernels of token selection share: describing the rows, assigning them to blocks, and
// the stages after the scoring.
#include "kernels/gpu/row_steps.hpp"
#include "kernels/ops/select/stages.hpp"

namespace mla::gpu {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void select_rows_kernel(const Select s, const int checked) {
  wait_for_prior_kernel();
  allow_next_kernel();
  const int index = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  if (index < s.rows) s.describe_row(index);
  if (index < checked) s.queries.of(index, s.faults);
}

}  // namespace

std::string load_select_rows(Device& device) {
  const std::string reason = gpu::load(device, select_rows_kernel);
  return reason.empty() ? load_row_step<SelectStage>(device) : reason;
}

void run_stage(const Select& s, Device& device, void* stream) {
  const SelectStage stage{s};
  for_each_row(device, stream, s.rows, stage.items(), stage);
}

void describe_rows(const Select& s, Device& device, void* stream) {
  // Every request's offsets are checked here, since no row belongs to a request whose offsets are
  // invalid.
  const int checked = s.first_token == 0 && s.queries.offsets != nullptr ? s.batch : 0;
  gpu::launch(device, stream, {dim3(ceil_div(max(s.rows, checked), kThreads)), kThreads},
              select_rows_kernel, s, checked);
}

// The lengths are on the device, so the host cannot balance them. With several rounds of resident
// blocks, the GPU's block scheduler does. A call with few keys takes fewer rounds, since each block
// first waits for its queries and its pages.
SelectGrid SelectGrid::of(const Select& s, int max_rows, int span_keys, int resident_blocks) {
  constexpr int kMaxRounds = 4;
  constexpr int kAmpleSpans = 8;  // for each block
  constexpr int kFewShares = 8;
  constexpr int kPrologueSpans = 2;  // the spans that take as long as loading a block's queries
  const int rows = s.has_token_keys() ? 1 : min(ceil_div(s.queries.tokens, s.batch), max_rows);
  const int groups = ceil_div(s.rows, rows);
  const int spans = ceil_div(s.max_keys, span_keys);
  const auto rounds = static_cast<int>(
      clamp<int64_t>(int64_t{groups} * spans / (kAmpleSpans * resident_blocks), 1, kMaxRounds));
  const int least = min(max(rounds * resident_blocks / groups, 1), spans);
  // With few shares, the last round of blocks may leave much of the chip idle. A few more can fill
  // it, at the cost of loading each group's queries more often.
  const auto cost = [&](int count) {
    return ceil_div<int64_t>(int64_t{groups} * count, resident_blocks) *
           (ceil_div(spans, count) + kPrologueSpans);
  };
  int shares = least;
  for (int more = least + 1; rounds > 1 && more <= min(kFewShares, spans); ++more) {
    if (cost(more) < cost(shares)) shares = more;
  }
  return {rows, shares, groups * shares};
}

}  // namespace mla::gpu
