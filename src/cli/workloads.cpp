#include "src/cli/workloads.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "src/cli/csv.hpp"
#include "src/cli/layer_rows.hpp"

namespace mla::cli {
namespace {

constexpr int kSkewedLength = 131072;
constexpr int kMaxCount = 1 << 24;

// A workload's columns. Each is also a flag, which overrides it.
struct Column {
  const char* name;
  const char* flag;
  const char* fallback;
  bool makes_own_shape;  // the flag alone asks for one shape instead of the standard ones
};

constexpr std::array kColumns{Column{"op", "op", "decode", true},
                              Column{"batch", "batch", "32", true},
                              Column{"q_len", "q-len", "1", true},
                              Column{"heads", "heads", "16", true},
                              Column{"kv_len", "kv-len", "4096", true},
                              Column{"lengths", "lengths", "equal", true},
                              Column{"cache", "cache", "bf16", false},
                              Column{"d_qk", "d-qk", "0", false},
                              Column{"d_v", "d-v", "0", false},
                              Column{"kv_heads", "kv-heads", "0", false},
                              Column{"page_size", "page-size", "64", false},
                              Column{"split", "split", "none", false},
                              Column{"topk", "topk", "0", false},
                              Column{"q", "q", "default", false},
                              Column{"mask", "mask", "default", false},
                              Column{"window", "window", "0", false},
                              Column{"shared", "shared", "0", false},
                              Column{"mode", "mode", "default", false},
                              Column{"channels", "channels", "2048", false},
                              Column{"states", "states", "16", false},
                              Column{"bias", "bias", "none", false},
                              Column{"table", "table", "dense", false},
                              Column{"layout", "layout", "packed", false},
                              Column{"second", "second", "none", false},
                              Column{"second_topk", "second-topk", "128", false},
                              Column{"sinks", "sinks", "no", false},
                              Column{"softcap", "softcap", "0", false},
                              Column{"rows", "rows", "key", false},
                              Column{"overlap", "overlap", "0", false},
                              Column{"prompt", "prompt", "0", false},
                              Column{"token_room", "token-room", "0", false},
                              Column{"plan", "plan", "fresh", false},
                              Column{"sms", "sms", "0", false},
                              Column{"segments", "segments", "0", false},
                              Column{"pass", "pass", "forward", false}};

enum Op : size_t {
  kDecode,
  kSparseDecode,
  kSparsePrefill,
  kLatentPrefill,
  kDensePrefill,
  kBlockSparse,
  kAppend,
  kGather,
  kCopy,
  kSelect,
  kVsa,
  kScan,
  kPrepare,
  kLayer
};

class Fields {
 public:
  // `record` is null for a shape from flags.
  Fields(const Options& options, const Record* record) : options_(options), record_(record) {}

  int number(std::string_view name, int low = 1) const {
    const auto [text, what] = find(name);
    return parse_int(text, what, low, kMaxCount);
  }

  size_t choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
    const auto [text, what] = find(name);
    return parse_choice(text, what, choices);
  }

  bool is_none(std::string_view name) const { return lowercase(find(name).first) == "none"; }

  // What a message about the workload starts with.
  std::string where() const { return record_ != nullptr ? record_->where + ": " : ""; }

  std::string definition() const {
    std::string cells;
    for (const Column& column : kColumns)
      cells += fmt::format(",{}", quote_csv(plain_form(find(column.name).first)));
    return cells;
  }

 private:
  std::pair<std::string, std::string> find(std::string_view name) const {
    const Column& column = *std::ranges::find(kColumns, name, &Column::name);
    const std::string flag = fmt::format("--{}", column.flag);
    if (options_.has(column.flag)) return {options_.text(column.flag), flag};
    const auto is_given = [&] {
      return record_->cells.contains(column.name) && !record_->cells.at(column.name).empty();
    };
    if (record_ != nullptr && (column.makes_own_shape || is_given())) {
      return {record_->at(column.name), where() + column.name};
    }
    return {column.fallback, record_ != nullptr ? where() + column.name : flag};
  }

  const Options& options_;
  const Record* record_;
};

std::pair<mla_format, mla_encoding> read_cache_format(const Fields& fields, std::string_view name) {
  const size_t cache = fields.choice(
      name, {"bf16", "fp16", "e4m3", "e5m2", "fp8_656", "fp8_584", "fp8_528", "fp4_288", "fp8_132",
             "fp8_528_split", "fp4_288_split", "fp8_528_f32", "fp8_132_shuffled", "fp8_132_mx",
             "q8_0", "fp4_68", "fp4_352", "e4m3_fnuz"});
  // All but the last are in the order of mla_format.
  if (cache == reference::kLastCacheFormat) return {MLA_FORMAT_E4M3, MLA_ENCODING_FNUZ};
  return {static_cast<mla_format>(cache + 1), MLA_ENCODING_OCP};
}

void read_formats(const Fields& fields, harness::Shape& shape) {
  std::tie(shape.format, shape.encoding) = read_cache_format(fields, "cache");
  shape.uneven = false;

  const size_t q = fields.choice("q", {"default", "bf16", "fp16", "e4m3", "fp32"});
  shape.e4m3_q = q == MLA_FORMAT_E4M3;
  shape.float_q = shape.float_out = q > MLA_FORMAT_E4M3;
  shape.out_format = q < MLA_FORMAT_E4M3 ? static_cast<mla_format>(q) : 0;
}

void read_widths(const Fields& fields, size_t op, harness::Shape& shape) {
  const bool has_cache = shape.keys == harness::Keys::kPaged;
  const auto number_or = [&](std::string_view name, int fallback) {
    const int given = fields.number(name, 0);
    return given != 0 ? given : fallback;
  };
  const int latent =
      reference::token_bytes(shape.format) != 0 ? reference::token_values(shape.format) : 576;
  const int attended = has_cache ? latent : 192;
  shape.d_qk = number_or("d_qk", op < kSelect ? attended : 128);
  const int widest_value = std::min(shape.d_qk, shape.d_qk > 576 ? 1024 : 512);
  shape.d_v = number_or("d_v", !has_cache && shape.d_qk == 192 ? 128 : widest_value);
  if (shape.format == MLA_FORMAT_Q8_0 && shape.d_qk % reference::kQ8Values != 0)
    fail("{}d_qk is {}; it must be a multiple of {} with q8_0", fields.where(), shape.d_qk,
         reference::kQ8Values);
  shape.heads = fields.number("heads");
  shape.kv_heads = number_or("kv_heads", has_cache ? 1 : shape.heads);

  const size_t split = fields.choice("split", {"none", "q", "cache", "both"});
  shape.split_q = (split & 1) != 0;
  shape.split_cache = (split & 2) != 0;
  shape.shared_rope = shape.split_cache && !has_cache;
  if (split != 0 && shape.d_v == shape.d_qk) shape.d_rope = std::min(64, shape.d_qk / 2);
}

void read_visibility(const Fields& fields, size_t op, harness::Shape& shape) {
  enum Mask : size_t { kDefault, kNone, kCausal };
  enum Mode : size_t {
    kPlain,
    kInvariant,
    kUndeclared,
    kFp8Products,
    kInt16Products,
    kFastBackward
  };
  const bool lists_blocks = op == kBlockSparse || op == kVsa;
  const int topk = fields.number("topk", op == kSparseDecode || op == kSparsePrefill ||
                                                 op == kSelect || op == kLayer || lists_blocks
                                             ? 1
                                             : 0);
  (lists_blocks ? shape.block_list : shape.topk) =
      lists_blocks ? (topk + kBlockKeys - 1) / kBlockKeys : topk;
  const size_t mask = fields.choice("mask", {"default", "none", "causal"});
  shape.causal =
      mask == kCausal || (mask == kDefault && shape.q_len > 1 && (topk == 0 || op == kSelect));
  shape.causal_lists = op == kSparsePrefill && shape.q_len == fields.number("kv_len");
  if (const int window = fields.number("window", 0); window > 0) {
    shape.causal = false;
    shape.mask = MLA_MASK_WINDOW;
    shape.window_left = window - 1;
  }
  constexpr size_t kPerHead = 4;
  const size_t bias = fields.choice("bias", {"none", "random", "zeros", "band", "per_head"});
  if (bias == kPerHead) {
    shape.bias = {.format = MLA_FORMAT_FP32, .multiple = kBlockKeys};
  } else if (bias > 0) {
    shape.bias = {.format = MLA_FORMAT_FP16,
                  .by_head = false,
                  .values = static_cast<harness::BiasValues>(bias - 1),
                  .multiple = kBlockKeys};
  }
  const size_t mode = fields.choice("mode", {"default", "invariant", "undeclared", "fp8_products",
                                             "int16_products", "fast_backward"});
  shape.invariant = mode == kInvariant;
  shape.fp8_products = mode == kFp8Products;
  shape.int16_products = mode == kInt16Products;
  shape.fast_backward = mode == kFastBackward;
  shape.declares_groups = mode != kUndeclared;
  const int shared = fields.number("shared", 0);
  if (shared == 0) return;
  const int most = op == kDecode ? *std::ranges::min_element(shape.kv_lens) - shape.q_len + 1 : 0;
  if (shared > most)
    fail("{}shared is {}; it must be at most {}, the keys that all queries of a decode see",
         fields.where(), shared, std::max(most, 0));
  shape.groups = {{static_cast<int>(shape.kv_lens.size()), shared}};
}

void read_features(const Fields& fields, harness::Shape& shape) {
  shape.csr = fields.choice("table", {"dense", "csr"}) == 1;
  const size_t layout =
      fields.choice("layout", {"packed", "padded", "head_major", "misaligned", "misaligned_q"});
  shape.odd_q_strides = layout > static_cast<size_t>(harness::Layout::kMisaligned);
  shape.layout = static_cast<harness::Layout>(shape.odd_q_strides ? 0 : layout);
  shape.sinks = fields.choice("sinks", {"no", "yes"}) == 1;
  shape.softcap = static_cast<float>(fields.number("softcap", 0));
  if (fields.is_none("second")) return;
  if (shape.topk == 0 || shape.keys != harness::Keys::kPaged)
    fail("{}a second cache needs a sparse call", fields.where());
  const auto [format, encoding] = read_cache_format(fields, "second");
  if (reference::token_bytes(format) != 0 && reference::token_values(format) != shape.d_qk)
    fail("{}d_qk is {}; it must be {} with that second cache", fields.where(), shape.d_qk,
         reference::token_values(format));
  shape.second = {format, encoding, shape.page_size, fields.number("second_topk")};
}

// What a server's batches have, and uniform ones lack.
void read_batching(const Fields& fields, size_t op, harness::Shape& shape) {
  const int overlap = fields.number("overlap", 0);
  if (overlap > 100) fail("{}overlap is {}; it must be 0 to 100", fields.where(), overlap);
  shape.list_overlap = overlap / 100.0;
  shape.token_room = fields.number("token_room", 0);
  const int prompt = fields.number("prompt", 0);
  if (shape.token_room == 0 && prompt == 0) return;
  if (op != kDecode || !shape.groups.empty())
    fail("{}prompt and token_room need a decode with no shared keys", fields.where());
  shape.q_lens.assign(shape.kv_lens.size(), shape.q_len);
  if (prompt == 0) return;
  shape.kv_lens.push_back(prompt);
  shape.q_lens.push_back(prompt);
  shape.causal = shape.mask == MLA_MASK_NONE;
}

harness::Shape make_shape(const Fields& fields, size_t op) {
  enum Lengths : size_t { kEqual, kSpread, kSkewed };
  harness::Shape shape{.kv_lens = std::vector(fields.number("batch"), fields.number("kv_len"))};
  const size_t lengths = fields.choice("lengths", {"equal", "spread", "skewed"});
  if (lengths == kSkewed) shape.kv_lens[0] = kSkewedLength;
  for (size_t i = 0; lengths == kSpread && i < shape.kv_lens.size(); ++i) {
    const size_t length = shape.kv_lens[i];
    shape.kv_lens[i] = static_cast<int>(length / 2 + length * (37 * i % 64) / 64);
  }
  shape.q_len = fields.number("q_len");
  shape.page_size = fields.number("page_size");
  shape.prefill = op >= kSparsePrefill && op <= kBlockSparse;
  shape.max_logits = op == kSparsePrefill;  // which FlashMLA always gives
  read_formats(fields, shape);
  if (op == kDensePrefill || op == kBlockSparse || op == kVsa) {
    if (!reference::is_16_bit(shape.format))
      fail("{}dense_prefill, block_sparse and vsa take only bf16 or fp16 as cache", fields.where());
    shape.keys = harness::Keys::kByOffsets;
    for (const int length : shape.kv_lens) shape.q_lens.push_back(std::min(shape.q_len, length));
  }
  read_widths(fields, op, shape);
  read_visibility(fields, op, shape);
  read_features(fields, shape);
  read_batching(fields, op, shape);
  return shape;
}

harness::ScanShape make_scan(const Fields& fields) {
  const size_t format = fields.choice("cache", {"bf16", "fp16", "fp32"});
  return {.batch = fields.number("batch"),
          .channels = fields.number("channels"),
          .steps = fields.number("q_len"),
          .states = fields.number("states"),
          .format = std::array{MLA_FORMAT_BF16, MLA_FORMAT_FP16, MLA_FORMAT_FP32}[format],
          .segments = fields.number("segments", 0)};
}

harness::PrepareShape make_prepare(const Fields& fields) {
  const auto rows = static_cast<Rows>(fields.choice(
      "rows", {"latent", "query", "index_query", "key", "entry", "index_entry", "output"}));
  const int batch = fields.number("batch");
  const int q_len = fields.number("q_len");
  if (int64_t{batch} * q_len > kMaxCount)
    fail("{}batch * q_len is {}; it must be at most {}", fields.where(), int64_t{batch} * q_len,
         kMaxCount);
  return step_of(batch, q_len, fields.number("kv_len"),
                 {transform_of(rows, fields.number("heads"))});
}

Workload make_workload(const std::string& name, const Fields& fields) {
  const size_t op =
      fields.choice("op", {"decode", "sparse_decode", "sparse_prefill", "latent_prefill",
                           "dense_prefill", "block_sparse", "append", "gather", "copy", "select",
                           "vsa", "scan", "prepare", "layer"});

  const Operation operation =
      op < kAppend ? Operation::kAttend : static_cast<Operation>(op - kBlockSparse);
  const std::string definition = quote_csv(name) + fields.definition();
  Workload workload{name, operation, {}, {}, definition};
  if (op == kScan) {
    workload.scan = make_scan(fields);
  } else if (op == kPrepare) {
    workload.prepare = make_prepare(fields);
  } else {
    workload.shape = make_shape(fields, op);
  }
  workload.has_stale_plan = fields.choice("plan", {"fresh", "stale"}) == 1;
  workload.sms = fields.number("sms", 0);
  const size_t pass = fields.choice("pass", {"forward", "backward", "epilogue"});
  workload.is_backward = pass == 1;
  workload.has_epilogue = pass == 2;
  if (workload.has_epilogue &&
      (op != kSparsePrefill || workload.shape.layout != harness::Layout::kPacked ||
       workload.shape.format == MLA_FORMAT_FP16 || workload.shape.float_q))
    fail("{}pass is epilogue; only a packed sparse_prefill with a bf16 output has one",
         fields.where());
  if (workload.is_backward && !workload.shape.prefill && op != kVsa && op != kScan)
    fail("{}pass is backward; only the prefills, block_sparse, vsa and scan have one",
         fields.where());
  return workload;
}

}  // namespace

std::vector<std::string> workload_options() {
  std::vector<std::string> names{"workloads"};
  for (const Column& column : kColumns) names.emplace_back(column.flag);
  return names;
}

std::vector<Workload> select_workloads(const Options& options,
                                       const std::vector<std::string>& default_names) {
  const char* file = options.text("workloads");
  const bool names_none = options.words().empty() && file == nullptr;
  const bool own_shape = std::ranges::any_of(kColumns, [&](const Column& column) {
    return column.makes_own_shape && options.has(column.flag);
  });
  if (own_shape && names_none) return {make_workload("custom", {options, nullptr})};
  const std::vector<std::string>& patterns = names_none ? default_names : options.words();

  const std::vector<Record> records = file != nullptr
                                          ? parse_csv(read_file(file), file)
                                          : parse_csv(kStandardWorkloads, "workloads.csv");
  const auto matches = [](const std::string& pattern, const Record& record) {
    return fnmatch(pattern.c_str(), record.at("name").c_str(), 0) == 0;
  };
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(records,
                             [&](const Record& record) { return matches(pattern, record); })) {
      fail("no workload is named '{}'; see mla bench --list{}", pattern,
           options.has("csv") ? ". --csv takes no file: it prints, so add > FILE" : "");
    }
  }

  std::vector<Workload> workloads;
  for (const Record& record : records) {
    const auto selects = [&](const std::string& pattern) { return matches(pattern, record); };
    if (!patterns.empty() && std::ranges::none_of(patterns, selects)) continue;
    workloads.push_back(make_workload(record.at("name"), {options, &record}));
    for (const auto& [name, cell] : record.cells) {
      if (!name.empty() && name != "name" && std::ranges::count(kColumns, name, &Column::name) == 0)
        workloads.back().unknown_columns.push_back(name);
    }
  }
  return workloads;
}

Workload with_flags(const Workload& workload, const Options& flags) {
  const std::string table = fmt::format("{}\n{}\n", workload_header(), workload.definition);
  const Record record = parse_csv(table, workload.name).at(0);
  return make_workload(workload.name, {flags, &record});
}

std::string workload_header() {
  std::string header = "name";
  for (const Column& column : kColumns) header += fmt::format(",{}", column.name);
  return header;
}

}  // namespace mla::cli
