// What decides which keys the queries of a random case see.
#include <climits>
#include <cmath>
#include <numeric>

#include "src/harness/generate.hpp"

namespace mla::harness {
namespace {

constexpr int kBlock = 64;

int blocks_in(int tokens) { return std::max((tokens + kBlock - 1) / kBlock, 1); }

int most_queries(const Shape& shape) {
  return shape.q_lens.empty() ? shape.q_len : *std::ranges::max_element(shape.q_lens);
}

}  // namespace

void RandomCase::draw_masks() {
  args.mask = shape_.causal ? MLA_MASK_CAUSAL : shape_.mask;
  args.window_left = shape_.window_left;
  args.window_right = shape_.window_right;
  if (shape_.ranks > 0) deal_keys();
  if (shape_.lead > 0) {
    const std::span starts = allocate<int32_t>(Array::kKvStarts, args.batch);
    for (int request = 0; request < args.batch; ++request) starts[request] = lead_of(request);
  }
  if (shape_.tree) {
    const int64_t tokens = args.q_tokens + int64_t{args.batch} * args.q_len;
    std::ranges::generate(allocate<uint64_t>(Array::kTreeMask, tokens), std::ref(random_));
  }
  if (shape_.bias.format != 0) draw_bias();
  if (shape_.block_list > 0) draw_blocks();
  if (shape_.groups.empty() || !shape_.declares_groups) return;

  std::vector<int32_t> offsets{0};
  std::vector<int32_t> lengths;
  for (const Group& group : shape_.groups) {
    offsets.push_back(offsets.back() + group.requests);
    lengths.push_back(group.length);
  }
  prefix.groups = static_cast<int>(lengths.size());
  assign(Array::kPrefixOffsets, offsets);
  assign(Array::kPrefixLengths, lengths);
}

void RandomCase::deal_keys() {
  partition.ranks = shape_.ranks;
  partition.rank = shape_.rank;
  partition.run = shape_.run;
  assign(Array::kTotalLens, shape_.kv_lens);
  for (int& length : shape_.kv_lens) {
    int own = 0;
    for (int key = 0; key < length; ++key)
      own += key / shape_.run % shape_.ranks == shape_.rank ? 1 : 0;
    length = own;
  }
}

void RandomCase::draw_bias() {
  bias.format = shape_.bias.format;
  bias.batch = shape_.bias.by_request ? args.batch : 1;
  bias.q_len = shape_.bias.by_query ? std::max(most_queries(shape_), 1) : 1;
  bias.heads = shape_.bias.by_head ? args.heads : 1;
  bias.kv_len = std::max(*std::ranges::max_element(shape_.kv_lens), 1);
  bias.kv_len += (shape_.bias.multiple - bias.kv_len % shape_.bias.multiple) % shape_.bias.multiple;
  const Placement placement = place(Array::kBias, bias.format, bias.batch, bias.q_len, bias.heads,
                                    bias.kv_len, bias.strides);
  std::normal_distribution<float> normal;
  const auto draw = [&](int request, int key) {
    if (shape_.bias.values == BiasValues::kRandom)
      return random_() % 10 == 0 ? -INFINITY : normal(random_);
    const int64_t band = int64_t{key} * kBiasBands / std::max(shape_.kv_lens[request], 1);
    return shape_.bias.values == BiasValues::kZeros || band == request % kBiasBands ? 0 : -INFINITY;
  };
  for (int index = 0; index < bias.batch * bias.q_len * bias.heads; ++index) {
    const std::span values = row(placement, index / bias.heads / bias.q_len,
                                 index / bias.heads % bias.q_len, index % bias.heads);
    for (int key = 0; key < bias.kv_len; ++key) {
      const float value = draw(index / bias.heads / bias.q_len, key);
      if (bias.format == MLA_FORMAT_FP32) {
        as<float>(values)[key] = value;
      } else {
        as<uint16_t>(values)[key] = reference::bits_of(bias.format, value);
      }
    }
  }
}

void RandomCase::draw_blocks() {
  blocks.q_blocks = blocks_in(most_queries(shape_));
  blocks.list_size = shape_.block_list;
  const int kv_blocks = blocks_in(*std::ranges::max_element(shape_.kv_lens));
  const size_t request_lists = size_t{1} * args.heads * blocks.q_blocks;
  const std::span indices =
      allocate<int32_t>(Array::kBlockIndices, args.batch * request_lists * blocks.list_size);
  const std::array holes{-1, INT_MIN, INT_MAX, kv_blocks};
  std::bernoulli_distribution is_hole(shape_.holes);
  for (size_t list = 0; list < args.batch * request_lists; ++list) {
    std::vector<int> deck(blocks_in(shape_.kv_lens[list / request_lists]));
    std::iota(deck.begin(), deck.end(), 0);
    for (size_t i = 0; i < std::min<size_t>(blocks.list_size, deck.size()); ++i) {
      std::swap(deck[i], deck[i + random_() % (deck.size() - i)]);
      indices[list * blocks.list_size + i] =
          is_hole(random_) ? holes[random_() % holes.size()] : deck[i];
    }
  }
  if (shape_.list_lengths) {
    std::ranges::generate(allocate<int32_t>(Array::kBlockCounts, args.batch * request_lists),
                          [&] { return static_cast<int32_t>(random_() % (blocks.list_size + 1)); });
  }
  if (!shape_.block_sizes) return;
  blocks.kv_blocks = kv_blocks;
  blocks.sizes_stride = shape_.layout == Layout::kPacked ? 0 : kv_blocks + 1;
  // About one in six is empty, and as many are full.
  std::ranges::generate(
      allocate<int32_t>(Array::kBlockSizes, (args.batch - 1) * blocks.sizes_stride + kv_blocks),
      [&] { return std::clamp(static_cast<int>(random_() % 96) - 16, 0, kBlock); });
}

bool RandomCase::is_valid_in_block(int request, int position) {
  return blocks.kv_blocks == 0 ||
         position % kBlock <
             view<int32_t>(Array::kBlockSizes)[request * blocks.sizes_stride + position / kBlock];
}

}  // namespace mla::harness
