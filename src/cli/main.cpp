#include <mla/mla.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>
#include <vector>

#include "src/cli/commands.hpp"
#include "src/cli/text.hpp"

namespace mla::cli {
namespace {

constexpr const char* kUsage = R"(usage: mla COMMAND [OPTIONS]

  info             the build, the devices, and the kernels that each can run
  demo             a DeepSeek-V3-shaped decode loop, checked against float64
                     --batch N  --steps N
  check DIR...     replay case folders and compare with their stored results
  bench [NAME...]  time the standard workloads, or the named ones (* is a wildcard)
                     --list            print the workloads and stop
                     --workloads FILE  take them from a CSV in that form
                     --peers FILE      add the speed relative to a CSV of other times
                     --csv             print CSV instead of a table
                   or one shape, from any of
                     --batch N  --q-len N  --heads N  --kv-len N
                     --lengths equal|spread|skewed
                     --op decode|sparse_decode|sparse_prefill|latent_prefill|dense_prefill|
                          block_sparse|append|gather|copy|select|vsa|scan|prepare|layer
                   and for either
                     --cache bf16|fp16|e4m3|e4m3_fnuz|e5m2|fp8_656|fp8_584|fp8_528|fp4_288|
                             fp8_132|fp8_528_split|fp4_288_split|fp8_528_f32|fp8_132_shuffled|
                             fp8_132_mx|q8_0|fp4_68|fp4_352, or for a scan, fp32
                     --q bf16|fp16|e4m3|fp32  --topk N
                     --d-qk N  --d-v N  --kv-heads N  --page-size N
                     --split none|q|cache|both  --mask none|causal  --window N
                     --shared N
                     --mode invariant|undeclared|fp8_products|int16_products|fast_backward
                     --bias zeros|random|band|per_head  --sinks yes  --softcap N  --table csr
                     --layout padded|head_major|misaligned|misaligned_q
                     --second FORMAT  --second-topk N
                     --overlap PERCENT  --prompt N  --token-room N  --plan fresh|stale  --sms N
                     --channels N  --states N  --segments N  --pass forward|backward|epilogue
                     --rows latent|query|index_query|key|entry|index_entry|output
  sweep [NAME...]  change workloads in pairs of features, and list the calls that are slow for
                   their bytes and FLOPs. It takes workloads and shapes as bench does
                     --singles  change one feature at a time
                     --over X   list the calls that take X times what those explain (3)

  --device auto|cpu|cuda[:N]|hip[:N]  where to run; auto prefers a GPU
  --threads N                         for the CPU
  --kernel NAME                       force a kernel (demo, check, bench, sweep)

Exit status: 0 passed, 1 a result was wrong, 2 could not run.
)";

enum ExitStatus { kPassed, kWrong, kCouldNotRun };

ExitStatus run(const std::vector<std::string>& arguments) {
  if (arguments.empty()) {
    fmt::print(stderr, "{}", kUsage);
    return kCouldNotRun;
  }
  const auto asks_for_help = [](const std::string& word) {
    return word == "--help" || word == "-h";
  };
  if (arguments[0] == "help" || std::ranges::any_of(arguments, asks_for_help)) {
    fmt::print("{}", kUsage);
    return kPassed;
  }
  if (arguments[0] == "--version") {
    fmt::print("mla {}.{}.{}\n", MLA_VERSION_MAJOR, MLA_VERSION_MINOR, MLA_VERSION_PATCH);
    return kPassed;
  }
  const std::array commands{run_info, run_demo, run_check, run_bench, run_sweep};
  const size_t command =
      parse_choice(arguments[0], "the command", {"info", "demo", "check", "bench", "sweep"});
  return commands.at(command)(Arguments(arguments).subspan(1)) ? kPassed : kWrong;
}

int report(const char* message) {
  static_cast<void>(std::fflush(stdout));
  static_cast<void>(std::fprintf(stderr, "mla: %s\n", message));
  return kCouldNotRun;
}

}  // namespace
}  // namespace mla::cli

int main(int argc, char** argv) {
  using mla::cli::report;
  try {
    const int status = mla::cli::run({argv + 1, argv + argc});
    return std::fflush(stdout) == 0 ? status : report("cannot write the output");
  } catch (const std::bad_alloc&) {
    return report("out of host memory");
  } catch (const std::exception& error) {
    return report(error.what());
  }
}
