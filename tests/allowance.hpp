// Making operator new fail, in the library too.
#pragma once

namespace mla::test {

// The allocations that this thread may still make; negative for any number.
inline thread_local int allowance = -1;

}  // namespace mla::test
