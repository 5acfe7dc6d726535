// mla_cache_append and mla_cache_gather, bit for bit against the reference, on each back end.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/harness/replay.hpp"
#include "tests/cache_pair.hpp"

namespace mla::test {
namespace {

class CacheTest : public BackEndTest {
 protected:
  template <class Body>
  static void for_each_storage(Shape shape, Body body) {
    for (const Storage storage : all_storages()) {
      if (storage.format == MLA_FORMAT_FP16 && MLA_FP16 == 0) continue;
      if (reference::trailing_bytes(storage.format) != 0 && shape.kv_heads > 1) continue;
      SCOPED_TRACE(testing::Message()
                   << "format " << storage.format << ", encoding " << storage.encoding);
      shape.format = storage.format;
      shape.encoding = storage.encoding;
      body(RandomCase(shape));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(BackEnds, CacheTest, testing::Bool(), back_end_name);

TEST_P(CacheTest, EveryFormatAndLayout) {
  const std::vector<Shape> shapes{{.kv_lens = {37, 0, 5}, .heads = 1, .page_size = 6},
                                  {.kv_lens = {9, 4},
                                   .heads = 3,
                                   .kv_heads = 3,
                                   .page_size = 4,
                                   .split_cache = true,
                                   .csr = true,
                                   .layout = Layout::kPadded},
                                  {.kv_lens = {9, 4},
                                   .heads = 1,
                                   .d_qk = 77,
                                   .d_v = 70,
                                   .page_size = 1,
                                   .split_cache = true,
                                   .layout = Layout::kMisaligned},
                                  {.kv_lens = {3}, .heads = 1, .d_qk = 1088, .d_v = 1024}};
  for (const Shape& shape : shapes) {
    for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
      for_each_storage(shape, [&](const RandomCase& host) {
        Pair pair(client(), host, format);
        pair.check_gather();
        pair.check_append(random_rows(pair.values(), format));
      });
    }
  }
}

// Each byte of a token, be it a value, two values or a scale, takes all 256 values.
TEST_P(CacheTest, EveryCodeIsGathered) {
  for_each_storage({.kv_lens = {256}, .heads = 1, .page_size = 2}, [&](RandomCase host) {
    const size_t token_bytes = host.bytes(Array::kCache).size() / host.cache.num_pages / 2;
    // A scale and the values under it move at different rates, so that they meet in many pairs.
    for (size_t i = 0; std::byte& byte : host.bytes(Array::kCache)) {
      byte = static_cast<std::byte>(i / token_bytes * (2 * (i % token_bytes / 64) + 1) +
                                    i % token_bytes);
      ++i;
    }
    Pair(client(), host).check_gather();
  });
}

// All 65,536 inputs of each 16-bit format, which include every code's value and every tie.
TEST_P(CacheTest, EveryCodeIsAppended) {
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    for_each_storage({.kv_lens = {128}, .heads = 1, .d_qk = 512}, [&](RandomCase host) {
      if (reference::is_16_bit(host.cache.format)) return;
      if (format == MLA_FORMAT_BF16) host.bytes(Array::kCacheScale).clear();
      Pair pair(client(), host, format);
      Rows rows(pair.values());
      std::iota(rows.begin(), rows.end(), 0);
      const bool is_block = reference::token_bytes(host.cache.format) != 0;
      // The bytes of NaN are not pinned where it passes through 16 bits or a float.
      if (is_block)
        std::ranges::replace_if(
            rows, [&](uint16_t bits) { return std::isnan(value_of(format, bits)); }, 0);
      pair.check_append(rows);
      if (!is_block) return;
      // The largest code in every group keeps its scale at 1, so that the rest meet every code.
      const double largest =
          reference::Codebook::of(host.cache.format, host.cache.encoding).largest();
      for (size_t i = 0; i < rows.size(); ++i) {
        if (i % 16 == 15 || std::abs(value_of(format, rows[i])) > largest)
          rows[i] = bits_of(format, largest);
      }
      pair.check_append(rows);
    });
  }
}

TEST_P(CacheTest, EdgesOfQuantizing) {
  const auto appended = [&](Storage storage, const std::vector<double>& first_values) {
    RandomCase host(
        {.kv_lens = {1}, .heads = 1, .format = storage.format, .encoding = storage.encoding});
    host.bytes(Array::kCacheScale).clear();
    Pair pair(client(), host);
    Rows rows(pair.values());
    std::ranges::transform(first_values, rows.begin(),
                           [](double value) { return bits_of(MLA_FORMAT_BF16, value); });
    pair.transfer.rows.write(std::as_bytes(std::span(rows)));
    pair.transfer.append();
    pair.device.buffer(Array::kCache).read(pair.host.bytes(Array::kCache));
    const std::span key = pair.host.key<uint8_t>(0, 0);
    return std::vector<int>(key.begin(), key.end());
  };
  const auto first = [](const std::vector<int>& bytes, int count) {
    return std::vector(bytes.begin(), bytes.begin() + count);
  };
  EXPECT_EQ(
      first(appended({MLA_FORMAT_E4M3, MLA_ENCODING_FNUZ}, {-1e-9, 1e6, -INFINITY, NAN, 1}), 5),
      (std::vector{0, 0x7f, 0xff, 0x80, 0x40}));
  EXPECT_EQ(first(appended({MLA_FORMAT_E4M3}, {-1e-9, 1e6, -INFINITY, NAN, 1}), 5),
            (std::vector{0x80, 0x7e, 0xfe, 0x7f, 0x38}));
  EXPECT_EQ(first(appended({MLA_FORMAT_E5M2}, {1e6, -INFINITY, 1}), 3),
            (std::vector{0x7b, 0xfb, 0x3c}));

  const std::vector fp4 = appended({MLA_FORMAT_FP4_288}, {12, -1, 5, 0});
  EXPECT_EQ(first(fp4, 2), (std::vector{0x97, 0x04}));  // 6 and -0.5; 2.5 ties to 2
  EXPECT_EQ(fp4[256], 0x40);                            // a scale of 2
  EXPECT_EQ(fp4[257], 0x01);                            // the least, for a group of zeros
  EXPECT_EQ(appended({MLA_FORMAT_FP4_288}, {1, NAN})[256], 0x7f);

  // Group 1 has the scale 2, and the RoPE values have none.
  std::vector<double> row(513);
  row[16] = 12;
  row[512] = 3;
  const std::vector nvfp4 = appended({MLA_FORMAT_FP4_352}, row);
  EXPECT_EQ(nvfp4[8], 0x07);
  EXPECT_EQ(nvfp4[256], 0x44);
  EXPECT_EQ(nvfp4[320 + 8], 0x40);
  EXPECT_EQ(nvfp4[320 + 1], 0x01);
  // 7 is past 6, so the scale is 2. 3.5 ties to 4, and -0.5 is exact.
  EXPECT_EQ(appended({MLA_FORMAT_FP4_68}, {7, -1})[0], 0x96);

  const std::vector fp8 = appended({MLA_FORMAT_FP8_528}, {896, 2});
  EXPECT_EQ(first(fp8, 3), (std::vector{0x7e, 0x38, 0}));
  EXPECT_EQ(fp8[512], 127 + 1);
  EXPECT_EQ(fp8[513], 127 - 13);
  EXPECT_EQ(appended({MLA_FORMAT_FP8_528}, {1, NAN})[512], 0xff);

  // A scale of 2, and ties that round away from zero, as ggml's do.
  EXPECT_EQ(first(appended({MLA_FORMAT_Q8_0}, {-254, 1, -5, 0.5}), 6),
            (std::vector{0, 0x40, 0x81, 1, 0xfd, 0}));
  EXPECT_EQ(first(appended({MLA_FORMAT_Q8_0}, {INFINITY, 1}), 4),
            (std::vector{0xff, 0x7b, 0x7f, 0}));
  EXPECT_EQ(appended({MLA_FORMAT_Q8_0}, {1, NAN})[1], 0x7f);
}

TEST_P(CacheTest, EdgeOfNegativeSlots) {
  for_each_storage({.kv_lens = {20}, .heads = 1, .page_size = 4}, [&](const RandomCase& host) {
    Pair pair(client(), host);
    pair.slots[0] = pair.slots[19] = -1;
    pair.slots[7] = INT_MIN;
    pair.check_append(random_rows(pair.values(), pair.format));
  });
}

TEST_P(CacheTest, SlotsPastTheEndRaiseAFault) {
  Pair pair(client(),
            RandomCase({.kv_lens = {3}, .heads = 1, .page_size = 4, .format = MLA_FORMAT_FP8_584}));
  const Rows rows = random_rows(pair.values(), pair.format);
  pair.transfer.rows.write(std::as_bytes(std::span(rows)));
  const std::array<int32_t, 2> past{8, INT_MAX};
  pair.transfer.slots.write(std::as_bytes(std::span(past)));
  pair.transfer.append();
  pair.slots[0] = pair.slots[1] = -1;
  pair.expect_written(rows);
  EXPECT_EQ(client().take_faults(), MLA_FAULT_SLOT);
}

TEST_P(CacheTest, RopeInBothPairings) {
  constexpr int kPositions = 50;
  for (const mla_rope_pairing pairing : {MLA_ROPE_INTERLEAVED, MLA_ROPE_HALVES}) {
    for (const int d_rope : {64, 10}) {
      for_each_storage({.kv_lens = {7}, .heads = 1, .d_rope = d_rope}, [&](const RandomCase& host) {
        Pair pair(client(), host);
        // Factors of a few bits keep the float32 arithmetic exact, and so the bytes.
        std::vector<float> table(kPositions * d_rope);
        for (size_t i = 0; i < table.size(); ++i)
          table[i] = static_cast<float>(static_cast<int>(i * 37 % 17) - 8) / 8;
        const std::vector<int32_t> positions{3, 0, 49, kPositions, 20, -1, 7};
        const harness::Buffer cos_sin = upload(client(), table);
        const harness::Buffer device_positions = upload(client(), positions);
        Rows rows(pair.values());
        for (size_t i = 0; i < rows.size(); ++i)
          rows[i] = bits_of(pair.format, (static_cast<int>(i * 11 % 29) - 14) / 4.0);
        pair.transfer.rows.write(std::as_bytes(std::span(rows)));

        mla_append_args& args = pair.transfer.append_args;
        args.positions = reinterpret_cast<const int32_t*>(device_positions.data());
        args.cos_sin = reinterpret_cast<const float*>(cos_sin.data());
        args.max_positions = kPositions;
        args.pairing = pairing;
        pair.transfer.append();
        EXPECT_EQ(client().take_faults(), MLA_FAULT_POSITION);
        EXPECT_EQ(download<uint16_t>(pair.transfer.rows), rows);

        pair.slots[3] = pair.slots[5] = -1;
        for (const int token : {0, 1, 2, 4, 6}) {
          uint16_t* rope = &rows[(token + 1) * host.cache.d_qk - d_rope];
          for (int i = 0; i < d_rope / 2; ++i) {
            uint16_t& first = rope[pairing == MLA_ROPE_HALVES ? i : 2 * i];
            uint16_t& second = rope[pairing == MLA_ROPE_HALVES ? i + d_rope / 2 : 2 * i + 1];
            const double cosine = table[positions[token] * d_rope + i];
            const double sine = table[positions[token] * d_rope + d_rope / 2 + i];
            const double x = value_of(pair.format, first);
            const double y = value_of(pair.format, second);
            first = bits_of(pair.format, x * cosine - y * sine);
            second = bits_of(pair.format, y * cosine + x * sine);
          }
        }
        pair.expect_written(rows);
      });
    }
  }
}

// The table's values are exact in 16 bits, so both forms must write the same bytes.
TEST_P(CacheTest, WideIntegersAndNarrowTables) {
  constexpr int64_t kPastInt32 = int64_t{1} << 32;
  for (const mla_format format : {MLA_FORMAT_BF16, MLA_FORMAT_FP16}) {
    const RandomCase host({.kv_lens = {6}, .heads = 1, .format = MLA_FORMAT_FP8_656});
    Pair plain(client(), host);
    Pair wide(client(), host);
    std::vector<float> table(5 * 64);
    Rows narrow_table;
    for (int i = 0; float& value : table) {
      value = static_cast<float>(i++ * 37 % 17 - 8) / 8;
      narrow_table.push_back(bits_of(format, value));
    }
    // Truncated to 32 bits, tokens 1 and 2 would look valid, and token 3 would not be padding.
    std::vector<int64_t> slots(plain.slots.begin(), plain.slots.end());
    slots[1] += kPastInt32;
    slots[3] -= kPastInt32;
    plain.slots[1] = plain.slots[2] = plain.slots[3] = -1;
    const harness::Buffer buffers[] = {
        upload(client(), table), upload(client(), std::vector<int32_t>{4, 0, 0, 0, 1, 3}),
        upload(client(), narrow_table), upload(client(), slots),
        upload(client(), std::vector<int64_t>{4, 0, kPastInt32, 0, 1, 3})};
    plain.transfer.slots.write(std::as_bytes(std::span(plain.slots)));
    plain.transfer.append_args.cos_sin = reinterpret_cast<const float*>(buffers[0].data());
    plain.transfer.append_args.positions = reinterpret_cast<const int32_t*>(buffers[1].data());
    mla_append_args& args = wide.transfer.append_args;
    args.cos_sin_16 = buffers[2].data();
    args.cos_sin_format = format;
    args.slots = nullptr;
    args.slots_64 = reinterpret_cast<const int64_t*>(buffers[3].data());
    args.positions_64 = reinterpret_cast<const int64_t*>(buffers[4].data());
    const Rows rows = random_rows(plain.values(), MLA_FORMAT_BF16);
    for (Pair* pair : {&plain, &wide}) {
      pair->transfer.append_args.max_positions = 5;
      pair->transfer.rows.write(std::as_bytes(std::span(rows)));
      pair->transfer.append();
    }
    EXPECT_EQ(client().take_faults(), MLA_FAULT_SLOT | MLA_FAULT_POSITION);
    const std::vector written = download<std::byte>(wide.device.buffer(Array::kCache));
    EXPECT_TRUE(written == download<std::byte>(plain.device.buffer(Array::kCache)));
    EXPECT_FALSE(std::ranges::equal(written, wide.host.bytes(Array::kCache)));
  }
}

// The two buffers are slices of whole rows, in both directions.
TEST_P(CacheTest, KeysInTwoBuffers) {
  for_each_storage({.kv_lens = {19}, .heads = 2, .kv_heads = 2}, [&](const RandomCase& host) {
    Pair pair(client(), host);
    mla_append_args& append = pair.transfer.append_args;
    mla_gather_args& gather = pair.transfer.gather_args;
    append.strides = append.rope_strides = gather.out_strides =
        gather.out_rope_strides = {0, 0, host.cache.d_qk};
    append.keys_rope = gather.out_rope = static_cast<uint16_t*>(gather.out) + host.cache.d_qk - 64;
    pair.check_gather();
    pair.check_append(random_rows(pair.values(), pair.format));
  });
}

TEST_P(CacheTest, GatherRangesAndFaults) {
  Pair pair(client(), RandomCase({.kv_lens = {40, 8, 8, 8, 8},
                                  .heads = 1,
                                  .page_size = 8,
                                  .format = MLA_FORMAT_FP8_656,
                                  .csr = true}));
  const auto check = [&](const std::vector<int32_t>& starts, const std::vector<int32_t>& offsets,
                         const std::vector<int32_t>& slots, uint32_t faults) {
    const harness::Buffer device_starts = upload(client(), starts);
    pair.transfer.gather_args.starts = reinterpret_cast<const int32_t*>(device_starts.data());
    pair.transfer.offsets.write(std::as_bytes(std::span(offsets)));
    pair.transfer.rows.fill(harness::kPoison);
    pair.transfer.gather();
    Rows expected = read_rows(pair.host, slots, pair.format);  // zeros for a slot of -1
    expected.resize(pair.values(), 0xffff);
    EXPECT_EQ(download<uint16_t>(pair.transfer.rows), expected);
    EXPECT_EQ(client().take_faults(), faults);
  };
  const auto slot = [&](int request, int position) { return pair.host.slot_of(request, position); };
  check({15, 0, 7, 0, 0}, {0, 2, 2, 3, 3, 3}, {slot(0, 15), slot(0, 16), slot(2, 7)}, 0);
  check({39, -1, INT_MAX, 1, 0}, {0, 2, 3, 4, 5, 5}, {slot(0, 39), -1, -1, -1, slot(3, 1)},
        MLA_FAULT_KV_LENGTH);
  check({0, 0, 0, 0, 0}, {0, 1, -7, 1, 2, 999}, {slot(0, 0), slot(3, 0)}, MLA_FAULT_Q_OFFSETS);
  const int32_t kept = slot(1, 0);
  pair.host.page_entry(0, 0) = 99;
  pair.device.upload(pair.host, Array::kPageTable);
  check({0, 0, 0, 0, 0}, {0, 1, 2, 2, 2, 2}, {-1, kept}, MLA_FAULT_PAGE_ID);
}

TEST_P(CacheTest, ManyRequestsInAGraph) {
  Pair pair(client(), RandomCase({.kv_lens = mixed_lengths(300, 0, 2),
                                  .heads = 1,
                                  .d_qk = 64,
                                  .d_v = 64,
                                  .page_size = 2,
                                  .format = MLA_FORMAT_E5M2}));
  harness::record(client(), [&] {
    pair.transfer.gather();
    pair.transfer.append();
  })();
  const Rows rows = read_rows(pair.host, pair.slots, pair.format);
  EXPECT_EQ(download<uint16_t>(pair.transfer.rows), rows);
  pair.expect_written(rows);
}

TEST_P(CacheTest, BadArgumentsAreNamed) {
  Pair pair(client(), RandomCase({.kv_lens = {3}, .heads = 1, .format = MLA_FORMAT_FP8_656}));
  const auto expect = [&](auto call, auto args, const std::string& message, auto change) {
    mla_cache cache = pair.device.cache;
    args.cache = &cache;
    change(args, cache);
    EXPECT_EQ(call(client().context(), &args, client().stream()), MLA_ERROR_INVALID_ARGUMENT)
        << message;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, ": " + message, std::string(mla_last_error()));
  };
  const auto append = [&](const std::string& message,
                          void (*change)(mla_append_args&, mla_cache&)) {
    expect(mla_cache_append, pair.transfer.append_args, message, change);
  };
  const auto gather = [&](const std::string& message,
                          void (*change)(mla_gather_args&, mla_cache&)) {
    expect(mla_cache_gather, pair.transfer.gather_args, message, change);
  };
  static constexpr float kTable = 0;
  append("tokens is -1", [](auto& a, auto&) { a.tokens = -1; });
  append("slots is NULL", [](auto& a, auto&) { a.slots = nullptr; });
  append("keys is NULL", [](auto& a, auto&) { a.keys = nullptr; });
  append("format is 3", [](auto& a, auto&) { a.format = MLA_FORMAT_E4M3; });
  append("strides.request is 1", [](auto& a, auto&) { a.strides.request = 1; });
  append("pairing is 2", [](auto& a, auto&) { a.pairing = 2; });
  append("cos_sin is NULL", [](auto& a, auto&) { a.positions = a.slots; });
  append("max_positions is 0", [](auto& a, auto&) { a.positions = a.slots, a.cos_sin = &kTable; });
  append("cache->d_rope is 3; it must be even",
         [](auto& a, auto& c) { a.positions = a.slots, a.cos_sin = &kTable, c.d_rope = 3; });
  append("cache->strides.page is 1312; it must be at least",
         [](auto&, auto& c) { c.strides.page = 1312; });
  gather("out_tokens is 0", [](auto& a, auto&) { a.out_tokens = 0; });
  gather("out is NULL", [](auto& a, auto&) { a.out = nullptr; });
  gather("out_offsets is NULL", [](auto& a, auto&) { a.out_offsets = nullptr; });
  gather("page_table is NULL", [](auto& a, auto&) { a.page_table = nullptr; });
  gather("out_strides.token is 8; it must be at least 576",
         [](auto& a, auto&) { a.out_strides.token = 8; });
  pair.check_gather();  // the cache is as it was

  pair.transfer.append_args.tokens = pair.transfer.gather_args.batch = 0;
  pair.transfer.append_args.keys = pair.transfer.gather_args.out = nullptr;
  EXPECT_NO_THROW(pair.transfer.append());
  EXPECT_NO_THROW(pair.transfer.gather());
}

}  // namespace
}  // namespace mla::test
