// The mla program, run as a user runs it. MLA_PROGRAM names it, and MLA_VECTORS a folder of cases
// with FlashMLA's results.
#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "tests/tester.hpp"

namespace mla::test {
namespace {

namespace fs = std::filesystem;

void expect_run(const std::string& arguments, int status,
                std::initializer_list<std::string> phrases, const char* variables = "") {
  const char* program = std::getenv("MLA_PROGRAM");
  if (program == nullptr) GTEST_SKIP() << "MLA_PROGRAM is not set";
  // NOLINTNEXTLINE(cert-env33-c,bugprone-command-processor): the command is this test's own
  FILE* pipe = popen(fmt::format("{} '{}' {} 2>&1", variables, program, arguments).c_str(), "r");
  ASSERT_NE(pipe, nullptr);
  std::string output;
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) output += static_cast<char>(c);
  const int ending = pclose(pipe);
  EXPECT_EQ(WIFEXITED(ending) ? WEXITSTATUS(ending) : -1, status) << arguments << "\n" << output;
  for (const std::string& phrase : phrases)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, output);
}

TEST_P(KernelTest, MatchesFlashMlaVectors) {
  const char* folder = std::getenv("MLA_VECTORS");
  if (folder == nullptr) GTEST_SKIP() << "MLA_VECTORS is not set";
  const std::pair<const char*, mla_format> cases[] = {
      {"decode-bf16", MLA_FORMAT_BF16},
      {"decode-fp16-causal", MLA_FORMAT_FP16},
      {"sparse-prefill-bf16", MLA_FORMAT_BF16},
      {"sparse-decode-fp8-656", MLA_FORMAT_FP8_656},
      {"sparse-decode-fp8-584", MLA_FORMAT_FP8_584}};
  for (const auto& [name, format] : cases) {
    // A tuned kernel serves only some formats.
    RandomCase probe({.kv_lens = {0}, .format = format});
    if (!refusal(probe).empty()) continue;
    expect_run(fmt::format("check '{}/{}' --kernel {}", folder, name, kernel()), 0,
               {"PASS", fmt::format("{} on {}", name, kernel()),
                reference::is_16_bit(format) ? "" : " 0 bytes differ"});
  }
}

class Program : public testing::Test {
 protected:
  Program() { fs::create_directories(folder_); }
  ~Program() override { fs::remove_all(folder_); }

  std::string write(const std::string& name, std::string_view contents) const {
    std::ofstream(folder_ / name, std::ios::binary) << contents;
    return fmt::format("'{}'", (folder_ / name).string());
  }

  // A case with one key, whose value is therefore the output. Returns the command that checks it.
  std::string write_case(std::string_view manifest, double stored_output = 3) const {
    const auto bytes = [](auto value) {
      return std::string(reinterpret_cast<const char*>(&value), sizeof value);
    };
    const auto bf16 = [&](double value) {
      return bytes(reference::bits_of(MLA_FORMAT_BF16, value));
    };
    write("q.bin", bf16(2));
    write("cache.bin", bf16(3));
    write("block_table.bin", bytes(0));
    write("kv_lens.bin", bytes(1));
    write("out.bin", bf16(stored_output));
    write("lse.bin", bytes(2 * 3 * 0.5F));
    write("case.txt", manifest);
    return "check '" + folder_.string() + "'";
  }

  static std::string manifest(const std::string& from = "", const std::string& to = "") {
    std::string text =
        "op decode\nsoftmax_scale 0.5\ntensor q bf16 1 1 1 1\ntensor cache bf16 1 1 1 1\n"
        "tensor block_table i32 1 1\ntensor kv_lens i32 1\ntensor out bf16 1 1 1 1\ntensor lse f32 "
        "1 1 1\n";
    return text.replace(text.find(from), from.size(), to);
  }

  fs::path folder_ = fs::temp_directory_path() / fmt::format("mla test {}", getpid());
};

TEST_F(Program, InfoListsEveryKernel) {
  for (const mla_kernel_info& kernel : harness::Client(MLA_BACKEND_CPU).kernels()) {
    expect_run("info", 0, {"libmla 0.", "host compiler", kernel.name});
  }
}

// With a driver, that is no device; with none, it changes nothing.
TEST_F(Program, WithEveryGpuHidden) {
  mla_build_info build = MLA_BUILD_INFO_INIT;
  harness::check(mla_get_build_info(&build));
  if (build.gpu_backend == 0) GTEST_SKIP() << "this build has no GPU platform";
  constexpr const char* kHidden = "CUDA_VISIBLE_DEVICES=-1 HIP_VISIBLE_DEVICES=-1";
  expect_run(build.gpu_backend == MLA_BACKEND_CUDA ? "demo --device cuda" : "demo --device hip", 2,
             {"mla_context_create: no ", " device or driver was found"}, kHidden);
  expect_run("demo --batch 1 --steps 1", 0, {"kernel  cpu_", "PASS"}, kHidden);
}

TEST_F(Program, Demo) {
  expect_run("demo --device cpu --batch 2 --steps 3", 0, {"kernel  cpu_", "GB/s", "PASS"});
}

TEST_F(Program, CheckPassesRightResultsAndFailsWrongOnes) {
  expect_run(write_case(manifest()), 0, {"PASS"});
  expect_run(write_case(manifest(), 3.1), 1, {"FAIL"});
  expect_run(write_case(manifest("op decode\n", "\xef\xbb\xbf# note\r\n\r\n  op \t decode \r\n")),
             0, {"PASS"});
}

TEST_F(Program, CheckNamesWhatIsWrongWithAFolder) {
  expect_run("check no/such/folder", 2, {"cannot read the file no/such/folder/case.txt"});
  expect_run(write_case(manifest("0.5", "0,5")), 2, {"case.txt:2: softmax_scale is '0,5'"});
  expect_run(write_case(manifest("op decode", "op decode\ncasual 1")), 2,
             {"case.txt:2: 'casual' is not part"});
  expect_run(write_case(manifest("tensor kv_lens i32 1\n")), 2, {"has no 'tensor kv_lens' line"});
  expect_run(write_case(manifest("lse f32 1 1 1", "lse f32 1 1 2")), 2,
             {"case.txt:8: axis 2 of lse is 2"});
  expect_run(write_case(manifest("cache bf16", "cache f16")), 2,
             {"case.txt:4: the type of cache is 'f16'"});
  expect_run(write_case(manifest("i32 1 1", "i32 1 9")), 2,
             {"block_table.bin has 4 bytes; i32 [1, 9] needs 36"});
}

TEST_F(Program, CheckComparesAnAppendedCache) {
  const char* vectors = std::getenv("MLA_VECTORS");
  if (vectors == nullptr) GTEST_SKIP() << "MLA_VECTORS is not set";
  const auto read = [&](const char* name) {
    std::ifstream file(fs::path(vectors) / "sparse-decode-fp8-656" / name, std::ios::binary);
    return std::string(std::istreambuf_iterator<char>(file), {});
  };
  for (const char* name : {"q.bin", "cache.bin", "indices.bin", "out.bin", "lse.bin"})
    write(name, read(name));
  std::string source = read("cache_source.bin");
  source[1] ^= '\x80';  // the sign of the first value
  write("cache_source.bin", source);
  std::string text = read("case.txt");
  write("case.txt", text);
  const std::string command = fmt::format("check '{}'", folder_.string());
  expect_run(command, 1, {"FAIL", " 1 bytes differ"});
  write("case.txt", text.replace(text.find("page_size 64"), 12, "page_size 60"));
  expect_run(command, 2, {"a page of cache has 41984 bytes; it must have page_size (60) times"});
}

TEST_F(Program, BenchTimesAShapeFromFlags) {
  expect_run("bench --device cpu --batch 2 --kv-len 40 --d-qk 64 --page-size=4", 0,
             {"[1/1] custom", "TFLOP/s", "cpu_"});
}

TEST_F(Program, BenchTimesEveryOperation) {
  const std::string workloads =
      write("workloads.csv",
            "name,op,cache,batch,q_len,heads,kv_len,lengths,topk\n"
            "a,sparse_decode,fp8_584,1,1,2,40,equal,8\nb,sparse_prefill,bf16,1,3,2,40,equal,8\n"
            "c,append,fp4_288,2,1,1,9,equal,0\nd,gather,e4m3_fnuz,2,1,1,9,equal,0\ne,copy,bf16,2,1,"
            "1,9,equal,0\n");
  expect_run("bench --device cpu --workloads " + workloads, 0,
             {"\na ", "\nb ", "\nc ", "\nd ", "\ne "});
}

TEST_F(Program, BenchTimesALayerAndItsRows) {
  expect_run("bench --device cpu --op prepare --rows entry --batch 2 --q-len 9 --kv-len 40", 0,
             {"times a copy of its bytes"});
  if (kernels_of(MLA_OPERATOR_SELECT).empty()) GTEST_SKIP() << "this build lacks selection";
  expect_run("bench --device cpu --op layer --batch 2 --heads 2 --kv-len 40 --topk 4", 0,
             {"times its selection and attention"});
}

TEST_F(Program, BenchTimesPrefillAndSharing) {
  const std::string workloads =
      write("workloads.csv",
            "name,op,batch,q_len,heads,kv_len,lengths,topk,window,shared,mode\n"
            "a,dense_prefill,2,9,2,9,spread,,4,,\nb,block_sparse,1,70,1,140,equal,64,,,\n"
            "c,latent_prefill,1,5,2,9,equal,,,,invariant\nd,decode,3,1,2,70,equal,,,64,\n");
  expect_run("bench --device cpu --workloads " + workloads, 0, {"\na ", "\nb ", "\nc ", "\nd "});
  expect_run("bench --kv-len 9 --shared 10", 2, {"shared is 10; it must be at most 9"});
}

TEST_F(Program, BenchReadsWorkloadsAndPeers) {
  const std::string workloads = write("workloads.csv",
                                      "Name;Op;batch;q_len;heads;kv_len;lengths;d_qk\r\n;;;\r\n"
                                      "\"a, b\";decode;2;2;4;30;spread;32\r\n");
  const std::string peers =
      write("peers.csv", "name,gpu,peer_us\n\"a, b\",,12.5\n\"a, b\",another card,99\n");
  expect_run(fmt::format("bench --device cpu --csv --workloads {} --peers {}", workloads, peers), 0,
             {"name,device,kernel,time_us", "\n\"a, b\",", ",1,12.5,"});
  expect_run("bench --workloads " + write("bad.csv", "name,op,batch,kv_len\nx,decode,many,1"), 2,
             {"bad.csv:2: "});
}

TEST_F(Program, BenchGivesTheMeanSpeedOfEachGroup) {
  const std::string workloads =
      write("workloads.csv",
            "name,op,batch,q_len,heads,kv_len,lengths,topk\na-1,decode,1,1,2,9,equal,\n"
            "a-2,decode,1,1,2,9,equal,\nb-1,sparse_prefill,1,9,2,9,equal,4\n");
  const std::string peers = write("peers.csv", "name,gpu,peer_us\na-1,,1\na-2,,2\nb-1,,3\n");
  expect_run(fmt::format("bench --device cpu --workloads {} --peers {}", workloads, peers), 0,
             {"\na: geometric mean of 2 workloads", "\ngeometric mean of 3 workloads"});
}

TEST_F(Program, BenchReadsWorkloadsAsPandasAndSpreadsheetsSaveThem) {
  const auto list = [&](const std::string& text) {
    return "bench --list --workloads " + write("workloads.csv", text);
  };
  const std::string header = "name,op,batch,q_len,heads,kv_len,lengths\n";
  for (const std::string& text :
       {"," + header + "0,a,decode,128.0,1.0,16.0,4096.0,equal",
        header + "a,decode,1.28E+02,1,16,4.096e3,equal",
        "Shapes; for a 2\" rack,,,\n,,,\n" + header + "a,decode,128,1,16,4096,equal"})
    expect_run(list(text), 0, {"\na,decode,", ",128,1,16,", ",4096,"});
  expect_run(list(header + "a,decode,1.5,1,16,4096,equal"), 2,
             {"'1.5'; it must be a whole number"});
  expect_run(list(header + "a,decode,1,1,16,4.000,equal"), 2,
             {"'4.000', which may mean thousands"});
  expect_run(list("a,decode,1,1,16,4096,equal"), 2, {"has no header with the column 'name'"});
}

TEST_F(Program, BenchNamesAColumnThatItIgnores) {
  const std::string workloads =
      write("workloads.csv",
            "name,op,batch,q_len,heads,kv_len,lengths,pagesize\na,decode,1,1,2,9,equal,4");
  expect_run("bench --list --workloads " + workloads, 0, {"ignoring the column 'pagesize'"});
}

TEST_F(Program, BenchTimesWhatServersSend) {
  const std::string batch = "bench --device cpu --batch 2 --heads 2 --kv-len 40 ";
  expect_run(batch + "--prompt 5 --token-room 20 --plan stale", 0, {"custom"});
  expect_run(batch + "--op sparse_decode --q-len 3 --topk 9 --overlap 40", 0, {"custom"});
  expect_run(batch + "--op dense_prefill --prompt 5", 2, {"prompt and token_room need a decode"});
}

TEST_F(Program, BenchTimesBackwardPasses) {
  const std::string shape =
      "bench --device cpu --pass backward --batch 1 --heads 1 --q-len 9 --kv-len 9 ";
  expect_run(shape + "--op decode", 2, {"pass is backward; only"});
  for (const auto& [op, serves] : {std::pair{"dense_prefill", MLA_OPERATOR_PREFILL_BACKWARD},
                                   {"vsa --topk 64", MLA_OPERATOR_VSA_BACKWARD},
                                   {"scan --channels 3", MLA_OPERATOR_SCAN_BACKWARD}}) {
    if (kernels_of(serves).empty()) GTEST_SKIP() << "this build lacks the backward pass of " << op;
    expect_run(shape + "--op " + op, 0, {"times its forward call"});
  }
}

TEST_F(Program, BenchListsTheStandardWorkloads) {
  expect_run("bench --list 'dense-s*' --page-size 16", 0,
             {"dense-skewed,decode,64,1,16,512,skewed,bf16,576,0,0,16,none,0,default,default,0,0,"
              "default"});
}

TEST_F(Program, SweepTimesEachChangeThatTheLibraryTakes) {
  expect_run("sweep --device cpu --singles --over 1e-9 --batch 2 --heads 2 --kv-len 40", 0,
             {"  custom --page-size 1\n", "  custom --cache fp8_584 --d-qk 0 --d-v 0\n",
              "custom --second e4m3: left out, since", "a second cache needs a sparse call"});
  expect_run("sweep append-8k", 2, {"append-8k is not a call of attention"});
}

TEST_F(Program, SweepChangesPairs) {
  expect_run(
      "sweep --device cpu --over 1e-9 --op sparse_decode --d-qk 64 --topk 4 --batch 1 --heads 2 "
      "--kv-len 9",
      0, {"  custom --page-size 16 --second e4m3\n"});
}

TEST_F(Program, BadCommandLines) {
  expect_run("", 2, {"usage:"});
  expect_run("bench --help", 0, {"usage:"});
  expect_run("train", 2, {"the command is 'train'"});
  expect_run("demo --bach 2", 2, {"unknown option '--bach'"});
  expect_run("demo --batch", 2, {"--batch needs a value"});
  expect_run("demo --batch 0", 2, {"--batch is '0'"});
  expect_run("demo --device tpu", 2, {"--device is 'tpu'"});
  expect_run("demo --kernel fast", 2, {"--kernel is 'fast'"});
  expect_run("bench dense-tp9", 2, {"no workload is named 'dense-tp9'"});
  expect_run("bench --op sparse_decode", 2, {"--topk is '0'"});
  expect_run("bench dense-tp8 --cache fp8_584", 2, {"d_qk is 576; it must be 0 or 512"});
  expect_run("bench --heads 6 --kv-heads 4", 2, {"kv_heads is 4; it must divide heads"});
  expect_run("bench --batch 100000 --kv-len 10000000", 2, {"do not fit in memory"});
}

}  // namespace
}  // namespace mla::test
