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
    fail("{}: '{}' is not part of a decode case", entries_.begin()->second.where,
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

  harness::HostCase read() {
    manifest_.take("op", [](const std::string& value, const std::string& what) {
      return parse_choice(value, what, {"decode"});
    });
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
    read_tensors();
    manifest_.require_empty();
    return std::move(case_);
  }

 private:
  static constexpr int kAny = 0;

  void read_tensors() {
    std::string values;  // the type of q, which the cache and out must share
    std::string integers = "i32";
    std::string floats = "f32";
    mla_attention_args& args = case_.args;
    const std::vector q = read_tensor("q", Array::kQ, values, {kAny, kAny, kAny, kAny});
    args.batch = q[0];
    args.q_len = q[1];
    args.heads = q[2];
    mla_cache& cache = case_.cache;
    cache.d_qk = q[3];
    cache.format = values == "bf16" ? MLA_FORMAT_BF16 : MLA_FORMAT_FP16;
    const std::vector pages =
        read_tensor("cache", Array::kCache, values, {kAny, kAny, kAny, cache.d_qk});
    cache.num_pages = pages[0];
    cache.page_size = pages[1];
    cache.kv_heads = pages[2];
    args.page_table_len =
        read_tensor("block_table", Array::kPageTable, integers, {args.batch, kAny})[1];
    read_tensor("kv_lens", Array::kKvLens, integers, {args.batch});
    cache.d_v =
        read_tensor("out", Array::kOut, values, {args.batch, args.q_len, args.heads, kAny})[3];
    read_tensor("lse", Array::kLse, floats, {args.batch, args.q_len, args.heads});
  }

  // Returns the sizes. An empty `type` takes either 16-bit type, and is set to it.
  std::vector<int> read_tensor(const std::string& name, Array array, std::string& type,
                               std::vector<int> sizes) {
    const auto [where, values] = manifest_.take("tensor " + name);
    const std::string what = fmt::format("{}: the type of {}", where, name);
    if (type.empty()) type = parse_choice(values[0], what, {"bf16", "f16"}) == 0 ? "bf16" : "f16";
    parse_choice(values[0], what, {type});
    if (values.size() != sizes.size() + 1) {
      fail("{}: {} has {} axes; it must have {}", where, name, values.size() - 1, sizes.size());
    }

    double bytes = type.ends_with("16") ? 2 : 4;  // a double cannot overflow here
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int size =
          parse_int(values[axis + 1], fmt::format("{}: axis {} of {}", where, axis, name));
      if (sizes[axis] != kAny && size != sizes[axis]) {
        fail("{}: axis {} of {} is {}; to match q it must be {}", where, axis, name, size,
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
    std::memcpy(case_.allocate<char>(array, contents.size()).data(), contents.data(),
                contents.size());
    return sizes;
  }

  std::filesystem::path folder_;
  Manifest manifest_;
  harness::HostCase case_;
};

}  // namespace

harness::HostCase read_case_folder(const std::filesystem::path& folder) {
  return FolderReader(folder).read();
}

}  // namespace mla::cli
