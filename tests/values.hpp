// Rewriting the queries and keys of a random case as plain numbers, whatever their format.
#pragma once

#include <functional>
#include <set>

#include "tests/tester.hpp"

namespace mla::test {

// Changes a row's dequantized values. Its second argument is the row's position, or its head.
using RowEdit = std::function<void(std::span<double> values, int index)>;

// These two take a case of the packed layout with one KV head, and edit one request. A key in no
// cache is edited together with its value, which follows it in the row.
void edit_keys(RandomCase& host, int request, const RowEdit& edit);
void edit_queries(RandomCase& host, int request, const RowEdit& edit);

// What a row may hold that was never written, or that overflowed.
enum class Poison { kNan, kInfinities, kHuge, kTiny, kRandomBytes };
inline constexpr std::array kPoisons{Poison::kNan, Poison::kInfinities, Poison::kHuge,
                                     Poison::kTiny, Poison::kRandomBytes};

// The query rows of a case that were overwritten, and whose own results are therefore not checked.
class PoisonedRows {
 public:
  void poison(RandomCase& host, reference::Query row, Poison kind);
  bool holds(reference::Query row) const {
    return rows_.contains({row.request, row.token, row.head});
  }

 private:
  std::mt19937_64 random_{1};
  std::set<std::array<int, 3>> rows_;
};

}  // namespace mla::test
