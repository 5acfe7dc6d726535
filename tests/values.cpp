#include "tests/values.hpp"

namespace mla::test {
namespace {

const reference::Codebook& query_codes(RandomCase& host) {
  const mla_format format = host.args.q_format;
  return reference::Codebook::of(format != 0 ? format : host.reference().format(),
                                 host.args.q_encoding);
}

}  // namespace

void edit_keys(RandomCase& host, int request, const RowEdit& edit) {
  host.bind_host();
  if (host.keys.v == nullptr) {
    const reference::Cache cache(host.cache);
    std::vector<double> key(cache.args().d_qk);
    for (int position = 0; position < host.view<int32_t>(Array::kKvLens)[request]; ++position) {
      const auto [page, slot] = std::div(host.slot_of(request, position), host.cache.page_size);
      cache.read(page, slot, 0, key);
      edit(key, position);
      cache.write(page, slot, 0, key);
    }
    return;
  }
  const reference::Codebook& codes = reference::Codebook::of(host.keys.format);
  const int d_qk = host.keys.d_qk;
  std::vector<double> both(d_qk + host.keys.d_v);
  const std::span offsets = host.view<int32_t>(Array::kPageOffsets);
  for (int64_t row = offsets[request]; row < offsets[request + 1]; ++row) {
    const auto at = [&](int col) {
      return col < d_qk ? &host.view<uint16_t>(Array::kCache)[row * d_qk + col]
                        : &host.view<uint16_t>(Array::kValues)[row * host.keys.d_v + col - d_qk];
    };
    for (int col = 0; col < std::ssize(both); ++col) both[col] = codes.read(at(col), 0);
    edit(both, static_cast<int>(row - offsets[request]));
    for (int col = 0; col < std::ssize(both); ++col) codes.write(at(col), 0, both[col]);
  }
}

void edit_queries(RandomCase& host, int request, const RowEdit& edit) {
  const reference::Codebook& codes = query_codes(host);
  const double scale = codes.bits() == 8 ? host.view<float>(Array::kQScale)[0] : 1;
  const int rows = host.reference().q_len(request) * host.args.heads;
  for (int index = 0; index < rows; ++index) {
    const auto [token, head] = std::div(index, host.args.heads);
    const std::span row = host.query_row<std::byte>(request, token, head);
    std::vector<double> query(row.size() * 8 / codes.bits());
    for (int col = 0; col < std::ssize(query); ++col)
      query[col] = codes.read(row.data(), col) * scale;
    edit(query, head);
    for (int col = 0; col < std::ssize(query); ++col)
      codes.write(row.data(), col, query[col] / scale);
  }
}

void PoisonedRows::poison(RandomCase& host, reference::Query row, Poison kind) {
  rows_.insert({row.request, row.token, row.head});
  const reference::Codebook& codes = query_codes(host);
  const std::span bytes = host.query_row<std::byte>(row.request, row.token, row.head);
  if (kind == Poison::kRandomBytes) {
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random_()); });
    return;
  }
  const double huge = std::min(codes.largest(), std::array{1e6, 1e20, 3e38}[random_() % 3]);
  const double magnitude =
      std::array{reference::kNan, reference::kInfinity, huge, 1e-30}.at(static_cast<size_t>(kind));
  // Either the whole row, or a few of its values.
  const int step = random_() % 2 == 0 ? 1 : 37;
  for (int col = 0; col < std::ssize(bytes) * 8 / codes.bits(); col += step)
    codes.write(bytes.data(), col, random_() % 2 == 0 ? magnitude : -magnitude);
}

}  // namespace mla::test
