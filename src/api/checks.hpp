// Checks of the caller's arguments. Each failure names the field, its value and what is accepted.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "src/runtime/error.hpp"

namespace mla::api {

// The path to an argument, in pieces that are joined only if there is something to report.
struct Field {
  // NOLINTNEXTLINE(google-explicit-constructor): most fields are a plain name
  Field(const char* whole) : name(whole) {}
  Field(const char* path, const char* last, const char* ending = "")
      : owner(path), name(last), suffix(ending) {}

  const char* owner = "";  // such as "cache->"
  const char* name;
  const char* suffix = "";
};

}  // namespace mla::api

template <>
struct fmt::formatter<mla::api::Field> : formatter<string_view> {
  auto format(const mla::api::Field& field, format_context& context) const {
    return fmt::format_to(context.out(), "{}{}{}", field.owner, field.name, field.suffix);
  }
};

namespace mla::api {

// These keep every count of rows and every index into them inside an int.
inline constexpr int kMaxBatch = 1 << 24;
inline constexpr int kMaxHeads = 1 << 16;
inline constexpr int kMaxRows = 1 << 30;

template <class T>
T or_default(T value, T fallback) {
  return value != 0 ? value : fallback;
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(MLA_ERROR_INVALID_ARGUMENT, fmt::format(message, std::forward<Args>(args)...));
}

template <class T>
T* require_pointer(Field field, T* pointer) {
  if (pointer == nullptr) reject("{} is NULL; it is required", field);
  return pointer;
}

// Returns the value, which the bounds show to fit an int.
inline int require_range(Field field, int64_t value, int low, int high) {
  if (value < low || value > high) reject("{} is {}; it must be {} to {}", field, value, low, high);
  return static_cast<int>(value);
}

inline void require_zero(Field field, int64_t value, const char* when = "") {
  if (value != 0) reject("{} is {}; it must be 0{}", field, value, when);
}

inline void require_null(Field field, const void* pointer, const char* when) {
  if (pointer != nullptr) reject("{} is {}; it must be NULL{}", field, pointer, when);
}

// Also that no array from there can wrap round, since all that the limits allow are shorter.
inline void require_aligned(Field field, const void* pointer, size_t alignment) {
  constexpr uintptr_t kHighest = UINTPTR_MAX - (uintptr_t{1} << 60);
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % alignment != 0)
    reject("{} is {}; it must be aligned to {} bytes", field, pointer, alignment);
  if (address > kHighest)
    reject("{} is {}; an array from there must fit the address space", field, pointer);
}

inline void require_apart_from_out(Field field, const void* input, const void* out) {
  if (input == out) reject("out is {}, the same as {}; it needs memory of its own", out, field);
}

// An array of 32-bit numbers.
inline void require_array(Field field, const void* pointer) {
  require_aligned(field, require_pointer(field, pointer), sizeof(int32_t));
}

inline void allow_array(Field field, const void* pointer) {
  require_aligned(field, pointer, sizeof(int32_t));
}

// For an enum of two values, 0 and 1. Returns whether it is the second.
inline bool require_either(Field field, int32_t value, const char* first, const char* second) {
  if (value != 0 && value != 1)
    reject("{} is {}; it must be {} or {}", field, value, first, second);
  return value == 1;
}

// The size that the caller's struct claims. No field straddles a multiple of 8, so neither does the
// end of an older struct.
template <class Struct>
size_t claimed_size(Field name, const Struct* given) {
  constexpr uint32_t kLargest = 4096;
  uint32_t size = 0;
  std::memcpy(&size, require_pointer(name, given), sizeof size);
  if (size == 0 || size % 8 != 0 || size > kLargest) {
    reject("{}->struct_size is {}; it must be the struct's size, {}, as its _INIT macro sets it",
           name, size, sizeof(Struct));
  }
  return size;
}

// Copies an argument struct from a header of any age. Fields that it lacks are zero.
template <class Struct>
Struct read_struct(Field name, const Struct* given) {
  const size_t size = claimed_size(name, given);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    throw Error(
        MLA_ERROR_UNSUPPORTED,
        fmt::format("{}->struct_size is {} and a field past the first {} bytes is set; that "
                    "needs a newer libmla",
                    name, size, sizeof(Struct)));
  }
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

// Fills as much of a result struct as both sides know.
template <class Struct>
void write_struct(const char* name, Struct* given, Struct value) {
  const size_t size = claimed_size(name, given);
  value.struct_size = static_cast<uint32_t>(size);
  std::memcpy(given, &value, std::min(size, sizeof(Struct)));
}

}  // namespace mla::api
