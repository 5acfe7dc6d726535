// The library's one exception. Entry points turn it into a status and a message.
#pragma once

#include <mla/mla.h>

#include <stdexcept>
#include <string>

namespace mla {

class Error : public std::runtime_error {
 public:
  Error(mla_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  mla_status status() const { return status_; }

 private:
  mla_status status_;
};

}  // namespace mla
