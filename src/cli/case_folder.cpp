#include "src/cli/case_folder.hpp"

#include <fmt/ranges.h>

#include <cstring>
#include <map>

#include "src/cli/text.hpp"

namespace mla::cli {
namespace {

using harness::Array;

// The lines of case.txt. Each is taken once, so that what is left over can be reported.
class Manifest {
 public:
  struct Entry {
    std::string where;
    std::vector<std::string> values;
  };

  explicit Manifest(const std::filesystem::path& file) : file_(file.string()) {
    for (const Line& line : split_lines(read_file(file), file_)) {
      const std::vector<std::string> words = split_words(line.text);
      const bool is_tensor = !words.empty() && words[0] == "tensor";
      if (is_tensor ? words.size() < 4 : words.size() != 2) {
        fail("{}: expected 'KEY VALUE' or 'tensor NAME TYPE SIZE...', not '{}'", line.where,
             line.text);
      }
      const std::string key = is_tensor ? "tensor " + words[1] : words[0];
      const Entry entry{line.where, {words.begin() + (is_tensor ? 2 : 1), words.end()}};
      if (!entries_.emplace(key, entry).second) fail("{}: '{}' appears twice", line.where, key);
    }
  }

  bool has(const std::string& key) const { return entries_.contains(key); }

  Entry take(const std::string& key) {
    if (!has(key)) fail("{} has no '{}' line", file_, key);
    return std::move(entries_.extract(key).mapped());
  }

  // Calls parse(value, what) on a key's value.
  template <class Parse>
  auto take(const std::string& key, Parse parse) {
    const Entry entry = take(key);
    return parse(entry.values[0], fmt::format("{}: {}", entry.where, key));
  }

  void require_empty() const {
    if (entries_.empty()) return;
    fail("{}: '{}' is not part of this kind of case", entries_.begin()->second.where,
         entries_.begin()->first);
  }

 private:
  std::string file_;
  std::map<std::string, Entry> entries_;
};

class FolderReader {
 public:
  explicit FolderReader(const std::filesystem::path& folder)
      : folder_(folder), manifest_(folder / "case.txt") {}

  StoredCase read() {
    const size_t op = manifest_.take("op", [](const std::string& value, const std::string& what) {
      return parse_choice(value, what, {"decode", "sparse_decode", "sparse_prefill"});
    });
    case_.is_prefill = op == 2;
    if (manifest_.has("softmax_scale")) {
      case_.args.softmax_scale =
          static_cast<float>(manifest_.take("softmax_scale", parse_positive));
    }
    if (manifest_.has("causal")) {
      case_.args.mask =
          manifest_.take("causal", [](const std::string& value, const std::string& what) {
            return parse_int(value, what, 0, 1) == 1 ? MLA_MASK_CAUSAL : MLA_MASK_NONE;
          });
    }
    read_queries();
    if (op == 0) {
      read_pages();
    } else {
      read_lists();
    }
    read_results();
    manifest_.require_empty();
    return std::move(stored_);
  }

 private:
  static constexpr int kAny = 0;

  bool has_tensor(const std::string& name) const { return manifest_.has("tensor " + name); }

  mla_format format() const { return wide_ == "bf16" ? MLA_FORMAT_BF16 : MLA_FORMAT_FP16; }

  // The sizes of a tensor with the given axes for each query token. A prefill case is one request.
  std::vector<int> by_token(std::vector<int> sizes) const {
    sizes.insert(sizes.begin(), case_.args.q_len);
    if (!case_.is_prefill) sizes.insert(sizes.begin(), case_.args.batch);
    return sizes;
  }

  void read_queries() {
    std::vector q = read_tensor("q", case_.bytes(Array::kQ), wide_, by_token({kAny, kAny}));
    if (case_.is_prefill) q.insert(q.begin(), 1);
    case_.args.batch = q[0];
    case_.args.q_len = q[1];
    case_.args.heads = q[2];
    case_.args.q_format = format();
    case_.cache.d_qk = case_.second_cache.d_qk = q[3];
  }

  void read_pages() {
    read_cache(0, "");
    case_.args.page_table_len =
        read_numbers("block_table", Array::kPageTable, "i32", {case_.args.batch, kAny})[1];
    read_numbers("kv_lens", Array::kKvLens, "i32", {case_.args.batch});
  }

  void read_lists() {
    if (case_.is_prefill) {
      case_.cache.format = format();
      case_.cache.page_size = 1;
      case_.cache.num_pages = read_numbers("kv", Array::kCache, wide_, {kAny, case_.cache.d_qk})[0];
    } else {
      read_cache(0, "");
    }
    read_selection(0, "");
    if (!has_tensor("extra_cache")) return;
    read_cache(1, "extra_");
    read_selection(1, "extra_");
  }

  void read_selection(size_t source, const std::string& prefix) {
    case_.selection_of(source).topk =
        read_numbers(prefix + "indices", of_source(source, Array::kIndices), "i32",
                     by_token({kAny}))
            .back();
    if (!has_tensor(prefix + "topk_length")) return;
    read_numbers(prefix + "topk_length", of_source(source, Array::kListLengths), "i32",
                 {case_.is_prefill ? case_.args.q_len : case_.args.batch});
  }

  // One of bytes has a page size of its own, and its format follows from the size of a token.
  void read_cache(size_t source, const std::string& prefix) {
    mla_cache& cache = case_.cache_of(source);
    const std::string name = prefix + "cache";
    const Array array = of_source(source, Array::kCache);
    if (!manifest_.has(prefix + "page_size")) {
      const std::vector pages = read_numbers(name, array, wide_, {kAny, kAny, kAny, cache.d_qk});
      cache.format = format();
      cache.num_pages = pages[0];
      cache.page_size = pages[1];
      cache.kv_heads = pages[2];
      return;
    }
    cache.page_size = manifest_.take(
        prefix + "page_size",
        [](const std::string& value, const std::string& what) { return parse_int(value, what); });
    const std::vector pages = read_numbers(name, array, "u8", {kAny, kAny});
    cache.num_pages = pages[0];
    for (mla_format block = MLA_FORMAT_FP8_656; block <= MLA_FORMAT_FP8_132; ++block) {
      if (int64_t{reference::token_bytes(block)} * cache.page_size == pages[1])
        cache.format = block;
    }
    if (cache.format == 0) {
      fail(
          "{}: a page of {} has {} bytes; it must have {}page_size ({}) times 656, 584, 528, 288 "
          "or 132",
          (folder_ / "case.txt").string(), name, pages[1], prefix, cache.page_size);
    }
    if (source != 0 || !has_tensor("cache_source")) return;
    read_tensor("cache_source", stored_.cache_source, wide_,
                {pages[0], cache.page_size, cache.d_qk});
    stored_.source_format = format();
  }

  void read_results() {
    const int heads = case_.args.heads;
    case_.cache.d_v = case_.second_cache.d_v =
        read_numbers("out", Array::kOut, wide_, by_token({heads, kAny})).back();
    read_numbers("lse", Array::kLse, "f32", by_token({heads}));
    if (has_tensor("max_logits"))
      read_numbers("max_logits", Array::kMaxLogits, "f32", by_token({heads}));
    if (has_tensor("sink")) read_numbers("sink", Array::kSinks, "f32", {heads});
  }

  std::vector<int> read_numbers(const std::string& name, Array array, std::string type,
                                std::vector<int> sizes) {
    return read_tensor(name, case_.bytes(array), type, std::move(sizes));
  }

  // Returns the sizes. An empty `type` takes either 16-bit type, and is set to it.
  std::vector<int> read_tensor(const std::string& name, std::vector<std::byte>& into,
                               std::string& type, std::vector<int> sizes) {
    const auto [where, values] = manifest_.take("tensor " + name);
    const std::string what = fmt::format("{}: the type of {}", where, name);
    if (type.empty()) type = parse_choice(values[0], what, {"bf16", "f16"}) == 0 ? "bf16" : "f16";
    parse_choice(values[0], what, {type});
    if (values.size() != sizes.size() + 1) {
      fail("{}: {} has {} axes; it must have {}", where, name, values.size() - 1, sizes.size());
    }

    // A type ends in its bits. A double cannot overflow here.
    double bytes = std::stod(type.substr(type.find_first_of("123456789"))) / 8;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int size =
          parse_int(values[axis + 1], fmt::format("{}: axis {} of {}", where, axis, name));
      if (sizes[axis] != kAny && size != sizes[axis]) {
        fail("{}: axis {} of {} is {}; to match the others it must be {}", where, axis, name, size,
             sizes[axis]);
      }
      sizes[axis] = size;
      bytes *= size;
    }
    const std::filesystem::path file = folder_ / (name + ".bin");
    const std::string contents = read_file(file);
    if (static_cast<double>(contents.size()) != bytes) {
      fail("{} has {} bytes; {} [{}] needs {:.0f}", file.string(), contents.size(), type,
           fmt::join(sizes, ", "), bytes);
    }
    into.resize(contents.size());
    std::memcpy(into.data(), contents.data(), contents.size());
    return sizes;
  }

  std::filesystem::path folder_;
  Manifest manifest_;
  StoredCase stored_;
  harness::HostCase& case_ = stored_.call;
  std::string wide_;  // the type of q, which every 16-bit tensor shares
};

}  // namespace

StoredCase read_case_folder(const std::filesystem::path& folder) {
  return FolderReader(folder).read();
}

}  // namespace mla::cli
