// One decode step from C++, on the GPU if there is one.
//   c++ decode.cpp $(pkg-config --cflags --libs mla)
#include <algorithm>
#include <iostream>
#include <mla/mla.hpp>
#include <vector>

namespace {

constexpr int kHeads = 16;
constexpr int kDqk = 576;
constexpr int kDv = 512;
constexpr uint16_t kOne = 0x3f80;  // in bf16
constexpr uint16_t kTwo = 0x4000;
constexpr uint16_t kThree = 0x4040;

template <class T>
mla::Buffer upload(const mla::Context& context, const std::vector<T>& values) {
  mla::Buffer buffer = context.allocate(values.size() * sizeof(T));
  context.copy(buffer.get(), values.data(), values.size() * sizeof(T));
  return buffer;
}

// A key of ones and a key of threes. Zero queries weigh them alike.
bool decode() {
  const mla::Context context;
  std::vector<uint16_t> keys(kDqk, kOne);
  keys.resize(2 * kDqk, kThree);
  std::vector<uint16_t> result(kHeads * kDv);
  const auto pages = upload(context, keys);
  const auto q = upload(context, std::vector<uint16_t>(kHeads * kDqk));
  const auto lengths = upload<int32_t>(context, {2});
  const auto table = upload<int32_t>(context, {1, 0});
  const auto out = upload(context, result);

  mla_cache cache = MLA_CACHE_INIT;
  cache.format = MLA_FORMAT_BF16;
  cache.num_pages = 2;
  cache.page_size = 1;
  cache.d_qk = kDqk;
  cache.data = pages.get();

  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  args.batch = 1;
  args.heads = kHeads;
  args.q = q.get();
  args.cache = &cache;
  args.kv_lens = static_cast<int32_t*>(lengths.get());
  args.page_table = static_cast<int32_t*>(table.get());
  args.page_table_len = 2;
  args.out = out.get();

  const mla_call_info info = context.decode_query(args);
  const auto workspace = context.allocate(info.workspace_bytes);
  args.workspace = workspace.get();
  args.workspace_bytes = info.workspace_bytes;
  context.decode(args);
  context.copy(result.data(), out.get(), result.size() * sizeof(uint16_t));

  const bool right = std::count(result.begin(), result.end(), kTwo) == kHeads * kDv;
  std::cout << info.kernel << " gave " << (right ? "the mean 2\n" : "a wrong result\n");
  return right;
}

}  // namespace

int main() {
  try {
    return decode() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
