#include "tests/allowance.hpp"

#include <algorithm>
#include <cstdlib>
#include <new>

#pragma GCC visibility push(default)
void* operator new(size_t bytes) {
  using mla::test::allowance;
  void* memory = allowance != 0 ? std::malloc(std::max<size_t>(bytes, 1)) : nullptr;
  if (memory == nullptr) throw std::bad_alloc();
  if (allowance > 0) --allowance;
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
#pragma GCC visibility pop
