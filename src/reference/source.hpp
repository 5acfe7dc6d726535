// Where a request's keys are: in a paged cache, or in arrays of their own.
#pragma once

#include <optional>

#include "src/reference/cache.hpp"

namespace mla::reference {

struct Place {
  int page;  // in arrays that are not flat, the request
  int slot;
};

class Source {
 public:
  explicit Source(const mla_attention_args& args);
  explicit Source(const mla_second_cache& second);

  mla_format format() const { return first_.args().format; }
  const mla_selection* selection() const { return table_.selection; }

  int64_t ratio() const { return table_.ratio; }

  int d_qk = 0;
  int d_v = 0;
  int d_rope = 0;
  int kv_heads = 0;

  // The range of a Place.
  int pages() const { return pages_; }
  int page_size() const { return page_size_; }

  struct Extent {
    int64_t length;    // as the caller gave it
    int64_t readable;  // the part of it that is there
    int64_t first;     // in the request's pages or the arrays
    const int32_t* pages;
  };
  Extent extent(int request) const;

  std::optional<Place> find(int request, const Extent& extent, int64_t key) const;
  std::optional<Place> find_slot(int64_t slot) const;

  // `key` has room for the wider of a key and a value.
  void read_key(Place place, int head, std::span<double> key) const;
  void read_value(Place place, int head, std::span<double> key) const;

 private:
  int pages_ = 0;
  int page_size_ = 0;
  mla_second_cache table_;
  const int32_t* starts_ = nullptr;
  const mla_keys* keys_ = nullptr;
  Cache first_;
  std::optional<Cache> ropes_;
  std::optional<Cache> values_;
};

}  // namespace mla::reference
