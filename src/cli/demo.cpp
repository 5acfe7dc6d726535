// mla demo: what a server does for one layer. The step is recorded once; each replay finds one more
// token in every request.
#include <numeric>

#include "src/cli/commands.hpp"
#include "src/cli/options.hpp"
#include "src/cli/text.hpp"
#include "src/cli/work.hpp"
#include "src/harness/accuracy.hpp"
#include "src/harness/replay.hpp"

namespace mla::cli {
namespace {

using harness::Array;

constexpr int kCheckedRows = 16;

harness::Shape deepseek_v3(int batch, int steps) {
  harness::Shape shape{.kv_lens = {}, .heads = 128, .room = steps};
  // Prompts of 1,000 to 4,000 tokens or so, each a few tokens short of needing a new page.
  for (int request = 0; request < batch; ++request) {
    shape.kv_lens.push_back((16 + request * 29 % 48) * shape.page_size - request % 8);
  }
  return shape;
}

void append_tokens(harness::RandomCase& host, const harness::DeviceCase& device) {
  for (int request = 0; request < host.args.batch; ++request) {
    const auto [offset, size] = host.append(request);
    device.buffer(Array::kCache)
        .write(std::span(host.bytes(Array::kCache)).subspan(offset, size), offset);
  }
  host.draw_queries();
  for (const Array array : {Array::kQ, Array::kKvLens, Array::kPageTable})
    device.upload(host, array);
}

}  // namespace

bool run_demo(Arguments arguments) {
  const Options options(arguments, {"kernel", "batch", "steps"});
  options.forbid_words();
  const auto client = options.open_device();
  const int batch =
      options.number("batch", client->device().backend == MLA_BACKEND_CPU ? 4 : 32, 1024);
  const int steps = options.number("steps", 8, 4096);

  const harness::Shape shape = deepseek_v3(batch, steps);
  harness::RandomCase host(shape);
  const harness::DeviceCase device(*client, host, options.text("kernel"));
  const harness::Replay step = harness::record(*client, [&] {
    device.plan();
    device.attend();
  });
  step();  // to warm up

  fmt::print("DeepSeek-V3 decode: {} requests, {} heads, widths {}/{}, bf16, pages of {}\n", batch,
             shape.heads, shape.d_qk, shape.d_v, shape.page_size);
  fmt::print("device  {}\nkernel  {}\n\n", describe(client->device()), device.kernel());
  fmt::print("{:>4} {:>9} {:>11} {:>9} {:>9} {:>10}\n", "step", "tokens", "time (us)", "GB/s",
             "TFLOP/s", "error");
  for (int index = 1; index <= steps; ++index) {
    append_tokens(host, device);
    device.poison_results();
    const double seconds = step();
    device.download_results(host);
    const harness::Accuracy accuracy = harness::measure(host, kCheckedRows);

    const std::span lengths = host.view<int32_t>(Array::kKvLens);
    const Work work(shape, lengths);
    fmt::print("{:>4} {:>9} {:>11.1f} {:>9.1f} {:>9.2f} {:>10.2e}\n", index,
               std::reduce(lengths.begin(), lengths.end()), seconds * 1e6, work.gigabytes(seconds),
               work.teraflops(seconds), accuracy.out_error);
    if (!accuracy.passed() || client->take_faults() != 0) {
      fmt::print("\nFAIL: {}\n", accuracy.describe());
      return false;
    }
  }
  fmt::print(
      "\nPASS: every step matches the float64 reference on {} heads of each request.\n"
      "Times are of single steps, planning included; `mla bench` gives steady figures.\n",
      kCheckedRows);
  return true;
}

}  // namespace mla::cli
