// Statuses and the thread's error message.
#include <array>
#include <cstdio>
#include <new>
#include <system_error>

#include "src/api/boundary.hpp"

namespace mla::api {
namespace {

// Fixed, so that reporting a failed allocation needs none.
thread_local std::array<char, 1024> last_error{};

}  // namespace

mla_status report_exception(const char* function) noexcept {
  const auto report = [&](mla_status status, const char* message) {
    static_cast<void>(
        std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message));
    return status;
  };
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(MLA_ERROR_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::system_error& error) {
    const bool exhausted = error.code() == std::errc::resource_unavailable_try_again;
    return report(exhausted ? MLA_ERROR_OUT_OF_MEMORY : MLA_ERROR_INTERNAL, error.what());
  } catch (const std::exception& error) {
    return report(MLA_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(MLA_ERROR_INTERNAL, "unknown exception");
  }
}

}  // namespace mla::api

const char* mla_last_error(void) { return mla::api::last_error.data(); }

const char* mla_status_name(mla_status status) {
  switch (status) {
    case MLA_OK:
      return "MLA_OK";
    case MLA_ERROR_INVALID_ARGUMENT:
      return "MLA_ERROR_INVALID_ARGUMENT";
    case MLA_ERROR_UNSUPPORTED:
      return "MLA_ERROR_UNSUPPORTED";
    case MLA_ERROR_NO_DEVICE:
      return "MLA_ERROR_NO_DEVICE";
    case MLA_ERROR_OUT_OF_MEMORY:
      return "MLA_ERROR_OUT_OF_MEMORY";
    case MLA_ERROR_DEVICE:
      return "MLA_ERROR_DEVICE";
    case MLA_ERROR_INTERNAL:
      return "MLA_ERROR_INTERNAL";
    default:
      return "unknown status";
  }
}
