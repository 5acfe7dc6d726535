// LDS races, and accesses outside any allocation.
#include <fmt/format.h>
#include <sanitizer/asan_interface.h>

#include <utility>
#include <vector>

#include "tests/sim/fiber.hpp"
#include "tests/sim/lds.hpp"
#include "tests/sim/wave.hpp"

// Null in a build without the sanitizer.
#pragma weak __asan_address_is_poisoned

namespace mla::sim {
namespace {

constexpr size_t kWordBytes = 4;
constexpr int16_t kNobody = -1;
constexpr int16_t kSeveral = -2;

// Who has touched a word since a barrier.
struct History {
  uint32_t barriers = 0;
  int16_t writer = kNobody;
  int16_t reader = kNobody;
  bool is_only_added_to = false;
};

struct Block {
  std::vector<std::byte> lds;
  std::vector<History> words;
  uint32_t barriers = 0;
};

Block block;

// Host code in a kernel's file is instrumented too, and may run on any thread.
__attribute__((tls_model("initial-exec"))) thread_local bool is_running = false;

void touch_lds(size_t offset, size_t bytes, bool writes) {
  if (offset + bytes > block.lds.size()) fail("reaches past the end of LDS");
  const auto thread = static_cast<int16_t>(place().thread.x);
  for (size_t word = offset / kWordBytes; word * kWordBytes < offset + bytes; ++word) {
    History& history = block.words[word];
    if (history.barriers != block.barriers) history = {block.barriers};
    const bool is_written = history.writer != kNobody && history.writer != thread;
    const bool is_read = history.reader != kNobody && history.reader != thread;
    if (is_written || (writes && is_read)) {
      fail(fmt::format("has an LDS race: it {} byte {}, which another has {} since barrier {}",
                       writes ? "writes" : "reads", word * kWordBytes,
                       is_written ? "written" : "read", block.barriers));
    }
    history.is_only_added_to = false;
    if (writes) {
      history.writer = thread;
    } else {
      history.reader = is_read ? kSeveral : thread;
    }
  }
}

void touch_memory(const char* first, size_t bytes, bool writes) {
  if (!is_running || bytes == 0) return;
  const size_t offset = reinterpret_cast<uintptr_t>(first) - reinterpret_cast<uintptr_t>(lds());
  if (offset < block.lds.size()) {
    touch_lds(offset, bytes, writes);
  } else if (__asan_address_is_poisoned != nullptr &&
             (__asan_address_is_poisoned(first) != 0 ||
              __asan_address_is_poisoned(first + bytes - 1) != 0)) {
    fail(fmt::format("{} {} bytes out of bounds", writes ? "writes" : "reads", bytes));
  }
}

// Most accesses are to a lane's own registers.
void touch(const void* address, size_t bytes, bool writes) {
  if (!Fiber::holds(address)) touch_memory(static_cast<const char*>(address), bytes, writes);
}

}  // namespace

void* lds() { return block.lds.data(); }

int add_in_lds(int* word, int amount) {
  const size_t offset = reinterpret_cast<uintptr_t>(word) - reinterpret_cast<uintptr_t>(lds());
  if (offset >= block.lds.size()) fail("adds to a word outside LDS");
  History& history = block.words[offset / kWordBytes];
  if (history.barriers == block.barriers && history.is_only_added_to) {
    history.writer = kSeveral;
  } else {
    touch_lds(offset, kWordBytes, true);
    history.is_only_added_to = true;
  }
  return std::exchange(*word, *word + amount);
}

void start_block(size_t lds_bytes) {
  block = {std::vector(lds_bytes, std::byte{0xff}),
           std::vector<History>(lds_bytes / kWordBytes + 1)};
  is_running = true;
}

void end_block() { is_running = false; }

void pass_barrier() { ++block.barriers; }

}  // namespace mla::sim

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)
#pragma GCC visibility push(default)

#define MLA_HOOKS(suffix, bytes)                                                           \
  void __tsan_##suffix##read##bytes(const void* at) { mla::sim::touch(at, bytes, false); } \
  void __tsan_##suffix##write##bytes(const void* at) { mla::sim::touch(at, bytes, true); }

extern "C" {
MLA_HOOKS(, 1)
MLA_HOOKS(, 2)
MLA_HOOKS(, 4)
MLA_HOOKS(, 8)
MLA_HOOKS(, 16)
MLA_HOOKS(unaligned_, 2)
MLA_HOOKS(unaligned_, 4)
MLA_HOOKS(unaligned_, 8)
MLA_HOOKS(unaligned_, 16)

void __tsan_read_range(const void* at, size_t bytes) { mla::sim::touch(at, bytes, false); }
void __tsan_write_range(const void* at, size_t bytes) { mla::sim::touch(at, bytes, true); }

void* __tsan_memset(void* to, int value, size_t bytes) {
  __tsan_write_range(to, bytes);
  return __builtin_memset(to, value, bytes);
}

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  __tsan_read_range(from, bytes);
  __tsan_write_range(to, bytes);
  return __builtin_memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  return __tsan_memmove(to, from, bytes);
}

void __tsan_atomic32_store(int* at, int value, int /*order*/) {
  __atomic_store_n(at, value, __ATOMIC_SEQ_CST);
}

void __tsan_init() {}
void __tsan_func_entry(void* /*caller*/) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void** /*at*/) {}
void __tsan_vptr_update(void** /*at*/, void* /*table*/) {}
}

#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,misc-use-internal-linkage)
