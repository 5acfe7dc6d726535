// Dividing a call's workspace into arrays.
#pragma once

#include "kernels/common/numeric/math.hpp"
#include "src/api/layout.hpp"

namespace mla::api {

// With no memory, it only adds up the size.
class WorkspaceArrays {
 public:
  // The first `taken` bytes are already in use.
  explicit WorkspaceArrays(void* memory, size_t taken = 0)
      : memory_(static_cast<char*>(memory)), bytes_(taken) {}

  // Places an array of `rows` times `cols` items.
  template <class T>
  void take(T*& array, int64_t rows, int64_t cols = 1) {
    if (rows > kMaxSpan / int64_t{sizeof(T)} / max<int64_t>(cols, 1))
      reject("the call's shape is too large; its workspace must fit the address space");
    bytes_ = round_up(bytes_, kAlignment);
    const size_t lead = -reinterpret_cast<uintptr_t>(memory_) % kAlignment;
    array = memory_ != nullptr ? reinterpret_cast<T*>(memory_ + lead + bytes_) : nullptr;
    bytes_ += rows * cols * sizeof(T);
  }

  // With room for aligning the first array.
  size_t bytes() const { return bytes_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;

  char* memory_;
  size_t bytes_;
};

}  // namespace mla::api
