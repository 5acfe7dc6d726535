#include "src/reference/gradient.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/reference/attention.hpp"
#include "src/reference/scan.hpp"
#include "src/reference/vsa.hpp"

namespace mla::reference {
namespace {

using Doubles = std::vector<double>;

bool is_zero(const Doubles& values) {
  return std::ranges::count(values, 0.0) == std::ssize(values);
}

void add_times(Doubles& sum, double factor, const Doubles& values) {
  for (size_t i = 0; i < std::min(sum.size(), values.size()); ++i) sum[i] += factor * values[i];
}

double dot(const Doubles& a, const Doubles& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// Returns each logit's gradient, from the softmax's weights and their gradients.
Doubles through_softmax(const Doubles& weights, const Doubles& d_weights) {
  Doubles d_logits = weights;
  const double mean = dot(weights, d_weights);
  for (size_t i = 0; i < weights.size(); ++i) d_logits[i] *= d_weights[i] - mean;
  return d_logits;
}

// One softmax of a query over some keys, in Video Sparse Attention.
struct VideoSoftmax {
  const Doubles& q;
  const std::vector<Doubles>& keys;
  const std::vector<Doubles>& values;
  double scale;

  // Calls add(i, d_key, d_value) for each key, and returns d_q.
  template <class Add>
  Doubles differentiate(const Doubles& d_out, Add add) const {
    Doubles weights;
    Doubles d_weights;
    for (size_t i = 0; i < keys.size(); ++i) {
      weights.push_back(scale * dot(q, keys[i]));
      d_weights.push_back(dot(d_out, values[i]));
    }
    const double top = weights.empty() ? 0 : std::ranges::max(weights);
    for (double& weight : weights) weight = std::exp(weight - top);
    const double total = std::reduce(weights.begin(), weights.end());
    for (double& weight : weights) weight /= total;
    const Doubles d_logits = through_softmax(weights, d_weights);
    Doubles d_q(q.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      add_times(d_q, scale * d_logits[i], keys[i]);
      Doubles d_key(q.size());
      Doubles d_value(q.size());
      add_times(d_key, scale * d_logits[i], q);
      add_times(d_value, weights[i], d_out);
      add(i, d_key, d_value);
    }
    return d_q;
  }
};

// The sparse part attends to tokens and the coarse part to the means of blocks, so both are a
// softmax over groups of tokens, whose gradients their tokens share.
void differentiate_video(const mla_vsa_backward_args& args, int request, int head,
                         std::vector<Gradient>& all) {
  using Group = VideoHead::Group;
  const mla_vsa_args& forward = *args.forward;
  const VideoHead video(forward, request, head);
  const auto share = [&](Gradient& gradient, Group group, const Doubles& values) {
    for (int token = group.first; token < group.first + group.size; ++token)
      add_times(gradient.row({request, token, head}), 1.0 / group.size, values);
  };
  const auto attend = [&](Group queries, const std::vector<Group>& groups, const Doubles& d_out) {
    std::vector<Doubles> keys;
    std::vector<Doubles> values;
    for (const Group group : groups) {
      keys.push_back(video.key(group));
      values.push_back(video.value(group));
    }
    const auto add = [&](size_t i, const Doubles& d_key, const Doubles& d_value) {
      share(all[1], groups[i], d_key);
      share(all[2], groups[i], d_value);
    };
    share(
        all[0], queries,
        VideoSoftmax{video.query(queries), keys, values, video.scale()}.differentiate(d_out, add));
  };

  std::vector<Group> key_blocks;
  for (int block = 0; block < video.kv_blocks(); ++block) {
    if (video.kv_block(block).size > 0) key_blocks.push_back(video.kv_block(block));
  }
  for (int block = 0; block < video.q_blocks(); ++block) {
    const Group queries = video.q_block(block);
    Doubles d_coarse(forward.d);
    for (int token = queries.first; token < queries.first + queries.size; ++token) {
      const Doubles d_out = video.read(args.d_out, args.d_out_strides, forward.q_len, token);
      if (is_zero(d_out)) continue;
      attend({token, 1}, video.tokens_of(video.chosen(block)), d_out);
      const Doubles gate = video.gate(token);
      const Doubles coarse = video.coarse(block);
      for (int col = 0; col < forward.d; ++col) {
        d_coarse[col] += d_out[col] * gate[col];
        all[3].row({request, token, head})[col] = d_out[col] * coarse[col];
      }
    }
    if (!is_zero(d_coarse)) attend(queries, key_blocks, d_coarse);
  }
}

enum ScanGradient : size_t { kDu, kDDelta, kDb, kDc, kDz, kDa, kDd, kDBias, kDInitial };

void differentiate_channel(const mla_scan_backward_args& args, int request, int channel,
                           std::vector<Gradient>& all) {
  const ScanChannel own(*args.forward, request, channel);
  const mla_scan_args& forward = own.args;
  const Doubles d_out =
      own.read(args.d_out, forward.out_format, args.d_out_strides, args.d_out_step_stride);
  if (is_zero(d_out) && args.d_final_state == nullptr) return;
  const auto add = [&](ScanGradient to, int group, int row, int step, double term) {
    all[to].row({own.outer, group, row})[own.first + step] += term;
  };

  const Doubles y = own.ungated_output();
  Doubles dy = d_out;
  for (int t = 0; t < own.steps && forward.z != nullptr; ++t) {
    const double open = logistic(own.z[t]);
    dy[t] *= own.z[t] * open;
    add(kDz, 0, channel, t, d_out[t] * y[t] * (open + own.z[t] * open * (1 - open)));
  }
  Doubles d_dt(own.steps);
  for (int state = 0; state < forward.states; ++state) {
    const int index = channel * forward.states + state;
    const double a = forward.a[index];
    const auto [b, c, h] = own.history(state);
    double g = args.d_final_state != nullptr
                   ? args.d_final_state[int64_t{request} * all[kDInitial].width + index]
                   : 0;
    for (int t = own.steps - 1; t >= 0; --t) {
      const double decay = std::exp(own.dt[t] * a);
      g += c[t] * dy[t];
      add(kDc, own.group, state, t, dy[t] * h[t + 1]);
      add(kDb, own.group, state, t, g * own.dt[t] * own.u[t]);
      add(kDu, 0, channel, t, g * own.dt[t] * b[t]);
      d_dt[t] += g * (a * decay * h[t] + b[t] * own.u[t]);
      all[kDa].add_term(index, g * own.dt[t] * decay * h[t]);
      g *= decay;
    }
    if (own.has_initial_state) all[kDInitial].row({request, 0, 0})[index] = g;
  }
  for (int t = 0; t < own.steps; ++t) {
    if (forward.d != nullptr) add(kDu, 0, channel, t, dy[t] * forward.d[channel]);
    all[kDd].add_term(channel, dy[t] * own.u[t]);
    // The derivative of the softplus is 1 - exp(-dt).
    const double d_delta = d_dt[t] * (forward.softplus != 0 ? -std::expm1(-own.dt[t]) : 1);
    add(kDDelta, 0, own.delta_row, t, d_delta);
    all[kDBias].add_term(own.delta_row, d_delta);
  }
}

}  // namespace

std::vector<double> Gradient::stored_row(Index at) const {
  const int64_t first = offset_of({strides.request, strides.token, strides.head}, sizes[1],
                                  sizes[2], width, at[0], at[1], at[2]);
  std::vector<double> values(width);
  for (int col = 0; col < width; ++col) values[col] = read_plain(format, stored, first + col);
  return values;
}

std::vector<Gradient> gradients_of(const mla_prefill_backward_args& args) {
  const Attention call(*args.forward, true);
  const Source& shape = call.source();
  const Gradient::Index queries = call.query_sizes();
  const Gradient::Index keys{shape.pages(), shape.page_size(), shape.kv_heads};
  Gradient d_q{"d_q", args.d_q, call.format(), queries, shape.d_qk, args.d_q_strides};
  Gradient d_k{"d_k", args.d_k, call.format(), keys, shape.d_qk, args.d_k_strides};
  Gradient d_v{"d_v", args.d_v, call.format(), keys, shape.d_v, args.d_v_strides};
  Gradient d_sinks{"d_sinks", args.d_sinks, MLA_FORMAT_FP32, {1, 1, 1}, call.heads()};
  const Gradient given_out{"", args.d_out, call.format(), queries, shape.d_v, args.d_out_strides};
  const Gradient given_lse{"", args.d_lse, MLA_FORMAT_FP32, queries, 1, args.d_lse_strides};

  const auto differentiate = [&](Query query) {
    const Gradient::Index at = call.index_of(query);
    const Doubles d_out = given_out.stored_row(at);
    double d_lse = args.d_lse != nullptr ? given_lse.stored_row(at)[0] : 0;
    if (is_zero(d_out) && d_lse == 0) return;
    const Attention::Softmax row = call.softmax(query);
    Doubles key(std::max(shape.d_qk, shape.d_v));
    Doubles d_weights;
    for (const Attention::Key& each : row.keys) {
      shape.read_value(each.place, row.kv_head, key);
      d_weights.push_back(row.kept * dot(d_out, key));
    }
    // The sink keeps logistic(LSE - sink) of the output.
    const double through_sink = dot(row.weights, d_weights) * (1 - row.kept);
    d_sinks.add_term(query.head, -through_sink);
    d_lse += through_sink;
    const Doubles d_logits = through_softmax(row.weights, d_weights);
    for (size_t i = 0; i < row.keys.size(); ++i) {
      const Place place = row.keys[i].place;
      const Gradient::Index key_at{place.page, place.slot, row.kv_head};
      const double d_score = (d_logits[i] + row.weights[i] * d_lse) * row.slopes[i];
      shape.read_key(place, row.kv_head, key);
      add_times(d_q.row(at), d_score, key);
      add_times(d_k.row(key_at), d_score, row.q);
      add_times((args.d_v != nullptr ? d_v : d_k).row(key_at), row.weights[i] * row.kept, d_out);
    }
  };
  for (int request = 0; request < call.batch(); ++request) {
    for (int row = 0; row < call.q_len(request) * call.heads(); ++row)
      differentiate({request, row / call.heads(), row % call.heads()});
  }
  return {d_q, d_k, d_v, d_sinks};
}

std::vector<Gradient> gradients_of(const mla_vsa_backward_args& args) {
  const mla_vsa_args& forward = *args.forward;
  const mla_format format = forward.format != 0 ? forward.format : MLA_FORMAT_BF16;
  const Gradient::Index queries{forward.batch, forward.q_len, forward.heads};
  const Gradient::Index keys{forward.batch, forward.kv_len != 0 ? forward.kv_len : forward.q_len,
                             forward.heads};
  std::vector<Gradient> all{
      {"d_q", args.d_q, format, queries, forward.d, args.d_q_strides},
      {"d_k", args.d_k, format, keys, forward.d, args.d_k_strides},
      {"d_v", args.d_v, format, keys, forward.d, args.d_v_strides},
      {"d_gate", args.d_gate, format, queries, forward.d, args.d_gate_strides}};
  for (int matrix = 0; matrix < forward.batch * forward.heads; ++matrix)
    differentiate_video(args, matrix / forward.heads, matrix % forward.heads, all);
  return all;
}

std::vector<Gradient> gradients_of(const mla_scan_backward_args& args) {
  const mla_scan_args forward = with_defaults(*args.forward);
  const auto steps = [&](const char* name, const void* stored, int groups, int rows) {
    return Gradient{name,
                    stored,
                    forward.format,
                    {forward.offsets != nullptr ? 1 : forward.batch, groups, rows},
                    forward.steps};
  };
  const auto floats = [](const char* name, const void* stored, int width, int rows = 1) {
    return Gradient{name, stored, MLA_FORMAT_FP32, {rows, 1, 1}, width};
  };
  const int states = forward.channels * forward.states;
  std::vector<Gradient> all{steps("d_u", args.d_u, 1, forward.channels),
                            steps("d_delta", args.d_delta, 1, forward.delta_channels),
                            steps("d_b", args.d_b, forward.groups, forward.states),
                            steps("d_c", args.d_c, forward.groups, forward.states),
                            steps("d_z", args.d_z, 1, forward.channels),
                            floats("d_a", args.d_a, states),
                            floats("d_d", args.d_d, forward.channels),
                            floats("d_delta_bias", args.d_delta_bias, forward.delta_channels),
                            floats("d_initial_state", args.d_initial_state, states, forward.batch)};
  for (int row = 0; row < forward.batch * forward.channels; ++row)
    differentiate_channel(args, row / forward.channels, row % forward.channels, all);
  return all;
}

}  // namespace mla::reference
