// Checking an append or a gather bit for bit against the reference.
#pragma once

#include <cmath>

#include "src/harness/transfer.hpp"
#include "tests/tester.hpp"

namespace mla::test {

using harness::download;
using harness::Rows;
using harness::Transfer;
using harness::upload;
using reference::bits_of;
using reference::value_of;

inline Rows random_rows(size_t count, mla_format format) {
  std::mt19937 random(count);
  std::normal_distribution<double> normal;
  Rows rows(count);
  for (size_t i = 0; i < count; ++i)
    rows[i] = bits_of(format, std::ldexp(normal(random), static_cast<int>(i / 16 * 7 % 11) - 7));
  return rows;
}

// NaNs may differ in sign and payload.
inline void expect_same_values(const Rows& got, const Rows& expected, mla_format format) {
  ASSERT_EQ(got.size(), expected.size());
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == expected[i] ||
        (std::isnan(value_of(format, got[i])) && std::isnan(value_of(format, expected[i]))))
      continue;
    FAIL() << "value " << i << " is " << value_of(format, got[i]) << ", not "
           << value_of(format, expected[i]);
  }
}

// One cache on the host and on a device.
struct Pair {
  Pair(const harness::Client& client, RandomCase given, mla_format rows_format = MLA_FORMAT_BF16)
      : format(rows_format),
        host(std::move(given)),
        device(client, host),
        transfer(client, host, device, format),
        slots(slots_of(host)) {}

  size_t values() const { return transfer.rows.size() / sizeof(uint16_t); }

  // The device's cache is the host's after the reference has written `rows` to `slots`.
  void expect_written(const Rows& rows) {
    write_rows(host, slots, format, rows);
    for (const Array array : {Array::kCache, Array::kCacheRope}) {
      const std::vector got = download<std::byte>(device.buffer(array));
      const auto at = std::ranges::mismatch(got, host.bytes(array)).in1 - got.begin();
      ASSERT_EQ(at, std::ssize(got)) << "is " << static_cast<int>(got[at]) << ", not "
                                     << static_cast<int>(host.bytes(array)[at]);
    }
  }

  void check_append(const Rows& rows) {
    transfer.rows.write(std::as_bytes(std::span(rows)));
    transfer.slots.write(std::as_bytes(std::span(slots)));
    transfer.append();
    expect_written(rows);
  }

  void check_gather() {
    transfer.gather();
    expect_same_values(download<uint16_t>(transfer.rows), read_rows(host, slots, format), format);
  }

  mla_format format;
  RandomCase host;
  DeviceCase device;
  Transfer transfer;
  std::vector<int32_t> slots;
};

}  // namespace mla::test
