// The simulator's LDS, and what it checks of a kernel's loads and stores.
//
// Kernels are compiled with ThreadSanitizer's instrumentation, but access.cpp takes its calls. Two
// threads that touch a word of LDS between the same two barriers race unless both read it, in
// whichever order they happen to run. LDS starts as NaN and, like device memory, is an allocation
// of the exact size, whose bounds AddressSanitizer knows.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)

namespace mla::sim {

void* lds();

// An atomic addition, which races with any access but another.
int add_in_lds(int* word, int amount);

// Of the instructions that kernels note.
struct LdsCycles {
  int64_t taken = 0;
  int64_t without_conflicts = 0;
};

// Counts from now on, until it is given null.
void count_lds_cycles(LdsCycles* cycles);

// Lanes execute an instruction together if they note it at the same site equally often.
void note_lds_instruction(const void* address, size_t bytes, bool writes, int site);

}  // namespace mla::sim

#pragma GCC visibility pop

// ---- Within the simulator

namespace mla::sim {

void start_block(size_t lds_bytes);
void end_block();
void pass_barrier();
void end_lds_instructions();  // all the lanes of a wave have stopped

}  // namespace mla::sim
