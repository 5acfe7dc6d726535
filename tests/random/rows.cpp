// Random calls of append, gather and merge.
#include <cmath>

#include "src/harness/operator_case.hpp"
#include "tests/cache_pair.hpp"
#include "tests/random/shapes.hpp"

namespace mla::test {
namespace {

// What a gather leaves in rows of poison.
Rows gathered(Pair& pair, std::span<const int32_t> starts, std::span<const int32_t> offsets) {
  mla_attention_args args = pair.host.bind_host();
  args.kv_lens = nullptr;
  const reference::Source source(args);
  const size_t width = size_t{1} * pair.host.cache.kv_heads * pair.host.cache.d_qk;
  Rows rows(pair.values(), 0xffff);
  for (int request = 0; request < args.batch; ++request) {
    const int64_t first = offsets[request];
    if (first < 0 || offsets[request + 1] > std::ssize(pair.slots)) continue;
    std::vector<int32_t> slots;
    for (int64_t index = 0; index < offsets[request + 1] - first; ++index) {
      const auto place = starts[request] < 0 ? std::nullopt
                                             : source.find(request, source.extent(request),
                                                           starts[request] + index);
      slots.push_back(place ? place->page * pair.host.cache.page_size + place->slot : -1);
    }
    if (!slots.empty())
      std::ranges::copy(read_rows(pair.host, slots, pair.format), &rows[first * width]);
  }
  return rows;
}

struct MergeCall {
  mla_merge_args args = MLA_MERGE_ARGS_INIT;
  std::array<mla_states, 3> inputs{};

  static mla_call_info needs(const harness::Client& /*client*/) { return {}; }
  mla_status call(const harness::Client& client, const harness::Buffer& /*workspace*/) {
    const std::array states{inputs.data(), &inputs[1], &inputs[2]};
    mla_merge_args bound = args;
    bound.states = states.data();
    return mla_merge(client.context(), &bound, client.stream());
  }
};

class MergeCase : public harness::OnHost<MergeCall> {
 public:
  explicit MergeCase(Trial& trial) : trial_(trial) {
    args.batch = trial.size(1, 4 + trial.scale / 4);
    args.q_len = trial.size(1, 4);
    args.heads = trial.size(1, 20);
    args.d_v = trial.pick({512, 128, trial.size(1, 512)});
    args.inputs = trial.between(1, 3);
    args.out_format = draw_format();
    adopt(args.out, args.out_strides, place(args.out_format, 1, args.d_v), harness::Role::kResult);
    adopt(args.lse, args.lse_strides, place(MLA_FORMAT_FP32, 1, 1), harness::Role::kResult);
    for (mla_states& input : std::span(inputs).first(args.inputs)) draw(input);
  }

  void check() const {
    std::vector<double> got;
    std::vector<double> expected;
    for (int row = 0; row < args.batch * args.q_len * args.heads; ++row) {
      const auto [out, lse] = merged(row);
      const double stored = args.lse[offset(args.lse_strides, 1, row)];
      EXPECT_TRUE(stored == lse || std::abs(stored - lse) < 1e-5) << stored << ", not " << lse;
      expected.insert(expected.end(), out.begin(), out.end());
      for (int col = 0; col < args.d_v; ++col)
        got.push_back(reference::read_plain(args.out_format, args.out,
                                            offset(args.out_strides, args.d_v, row) + col));
    }
    EXPECT_LE(harness::relative_error(got, expected, expected),
              harness::output_limit(args.out_format));
  }

 private:
  mla_format draw_format() {
    return trial_.pick({MLA_FORMAT_FP32, MLA_FORMAT_BF16, MLA_FORMAT_FP16});
  }

  // The states follow each other as more requests would.
  harness::Strided place(mla_format format, int64_t count, int width) {
    return {format,
            trial_.layout(false),
            {static_cast<int>(count) * args.batch, args.q_len, args.heads},
            width};
  }

  std::array<int, 3> index_of(int row) const {
    return {row / args.heads / args.q_len, row / args.heads % args.q_len, row % args.heads};
  }

  int64_t offset(const mla_strides& strides, int width, int row) const {
    const auto [request, token, head] = index_of(row);
    return reference::offset_of({strides.request, strides.token, strides.head}, args.q_len,
                                args.heads, width, request, token, head);
  }

  // An empty row's values stay poison.
  void draw(mla_states& input) {
    input = MLA_STATES_INIT;
    input.format = draw_format();
    input.count = trial_.size(1, 6);
    harness::Strided out = place(input.format, input.count, args.d_v);
    harness::Strided lse = place(MLA_FORMAT_FP32, input.count, 1);
    for (int row = 0; row < input.count * args.batch * args.q_len * args.heads; ++row) {
      const bool is_empty = trial_.percent(20);
      lse.draw(index_of(row), trial_.engine, is_empty ? INFINITY : 3);
      if (!is_empty) out.draw(index_of(row), trial_.engine);
    }
    input.out_step = out.declared[0] * args.batch;
    input.lse_step = lse.declared[0] * args.batch;
    adopt(input.out, input.out_strides, std::move(out));
    adopt(input.lse, input.lse_strides, std::move(lse));
  }

  std::pair<std::vector<double>, double> merged(int row) const {
    std::vector<double> out(args.d_v);
    double sum = 0;
    for (const mla_states& input : std::span(inputs).first(args.inputs)) {
      for (int state = 0; state < input.count; ++state) {
        const int own = state * args.batch * args.q_len * args.heads + row;
        const double lse = input.lse[offset(input.lse_strides, 1, own)];
        if (std::isinf(lse)) continue;
        sum += std::exp(lse);
        const int64_t first = offset(input.out_strides, args.d_v, own);
        for (int col = 0; col < args.d_v; ++col)
          out[col] += std::exp(lse) * reference::read_plain(input.format, input.out, first + col);
      }
    }
    for (double& value : out) value = sum > 0 ? value / sum : 0;
    return {out, std::log(sum)};
  }

  Trial& trial_;
};

}  // namespace

void try_append(Trial& trial) {
  Pair pair(trial.client, RandomCase(draw_cache_shape(trial)), trial.wide_format());
  const int64_t capacity = pair.host.cache.num_pages * pair.host.cache.page_size;
  std::vector<int32_t> slots = pair.slots;
  for (int32_t& slot : slots) slot = trial.percent(10) ? -1 : slot;
  trial.harm({{slots, capacity, MLA_FAULT_SLOT}});
  const Rows rows = random_rows(pair.values(), pair.format);
  pair.transfer.rows.write(std::as_bytes(std::span(rows)));
  pair.transfer.slots.write(std::as_bytes(std::span(slots)));
  pair.transfer.append();
  trial.checked.push_back("append");
  const bool is_past = std::ranges::any_of(slots, [&](int32_t slot) { return slot >= capacity; });
  trial.judge([&](bool is_harmed) {
    // Negative slots are no fault.
    EXPECT_TRUE(is_harmed || !is_past);
    if (!is_harmed) return;
    std::ranges::transform(slots, pair.slots.begin(),
                           [&](int32_t slot) { return slot < capacity ? slot : -1; });
    pair.expect_written(rows);
  });
}

void try_gather(Trial& trial) {
  Pair pair(trial.client, RandomCase(draw_cache_shape(trial)), trial.wide_format());
  RandomCase& host = pair.host;
  std::vector<int32_t> starts;
  std::vector<int32_t> offsets{0};
  for (const int length : host.view<int32_t>(Array::kKvLens)) {
    starts.push_back(trial.percent(50) ? 0 : trial.between(0, length));
    offsets.push_back(offsets.back() + length - starts.back());
  }
  trial.harm({{starts, 1 << 24, MLA_FAULT_KV_LENGTH},
              {offsets, std::ssize(pair.slots) + 1, MLA_FAULT_Q_OFFSETS},
              {host.view<int32_t>(Array::kPageTable), host.cache.num_pages, MLA_FAULT_PAGE_ID},
              {host.view<int32_t>(Array::kPageOffsets), host.args.page_table_len + 1,
               MLA_FAULT_PAGE_OFFSETS}});
  for (const Array array : {Array::kPageTable, Array::kPageOffsets})
    pair.device.upload(host, array);
  const harness::Buffer device_starts = upload(trial.client, starts);
  pair.transfer.gather_args.starts = reinterpret_cast<const int32_t*>(device_starts.data());
  pair.transfer.offsets.write(std::as_bytes(std::span(offsets)));
  pair.transfer.gather();
  trial.checked.push_back("gather");
  trial.judge([&](bool /*is_harmed*/) {
    expect_same_values(download<uint16_t>(pair.transfer.rows), gathered(pair, starts, offsets),
                       pair.format);
  });
}

void try_merge(Trial& trial) {
  if (trial.is_hostile) return try_attention(trial);
  MergeCase host(trial);
  harness::OnDevice<MergeCall> device(trial.client, host);
  device.run();
  trial.checked.push_back("merge");
  device.download_results(host);
  EXPECT_TRUE(device.holds(host));
  trial.judge([&](bool /*is_harmed*/) { host.check(); });
}

}  // namespace mla::test
