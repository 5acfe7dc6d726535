#include "tests/sim/fiber.hpp"

#include <sanitizer/common_interface_defs.h>

#include <cstring>

// These are null in a build without the sanitizer.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

#ifdef __x86_64__
// swapcontext makes a system call, and a simulated MFMA takes 128 switches.
extern "C" void sim_swap_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .type sim_swap_stacks, @function
sim_swap_stacks:
  .irp register, rbx, rbp, r12, r13, r14, r15
  pushq %\register
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  popq %\register
  .endr
  ret
  .popsection
)");
#endif

namespace mla::sim {
namespace {

Fiber* running = nullptr;

void finish_switch(void* fake_stack, const void** from_stack, size_t* from_bytes) {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, from_stack, from_bytes);
  }
}

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body), stack_(std::make_unique_for_overwrite<Stack>()) {
  inside_.stack = stack_.get();
  inside_.stack_bytes = kStackBytes;
#ifdef __x86_64__
  // Six registers to pop, then start() to return to, then a null return address of its own.
  void (*const frame[8])() = {nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, start, nullptr};
  inside_.stack_pointer = stack_->bytes + kStackBytes - sizeof frame;
  std::memcpy(inside_.stack_pointer, static_cast<const void*>(frame), sizeof frame);
#else
  getcontext(&inside_.saved);
  inside_.saved.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&inside_.saved, start, 0);
#endif
}

void Fiber::start() {
  finish_switch(nullptr, &running->outside_.stack, &running->outside_.stack_bytes);
  running->body_();
}

void Fiber::switch_to(Context& to, Context& from) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  }
#ifdef __x86_64__
  sim_swap_stacks(&from.stack_pointer, to.stack_pointer);
#else
  swapcontext(&from.saved, &to.saved);
#endif
  finish_switch(fake_stack, &to.stack, &to.stack_bytes);
}

void Fiber::resume() {
  running = this;
  latest_stack = reinterpret_cast<uintptr_t>(stack_.get());
  switch_to(inside_, outside_);
}

void Fiber::yield() { switch_to(running->outside_, running->inside_); }

}  // namespace mla::sim
