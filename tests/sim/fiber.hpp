// A stack that runs in turns with its owner, in a way that AddressSanitizer can follow.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace mla::sim {

class Fiber {
 public:
  // `body` must never return.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it yields.
  void resume();

  // From inside a fiber.
  static void yield();

  // Whether an address is on the stack of the fiber that ran last.
  static bool holds(const void* address) {
    return reinterpret_cast<uintptr_t>(address) - latest_stack < kStackBytes;
  }

 private:
  struct Context {
#ifdef __x86_64__
    void* stack_pointer = nullptr;
#else
    ucontext_t saved{};
#endif
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void start();
  static void switch_to(Context& to, Context& from);

  static constexpr size_t kStackBytes = size_t{128} * 1024;
  struct alignas(16) Stack {
    std::byte bytes[kStackBytes];
  };

  static inline uintptr_t latest_stack = 0;

  void (*body_)();
  std::unique_ptr<Stack> stack_;
  Context inside_;
  Context outside_;
};

}  // namespace mla::sim
