#pragma once

#include <sstream>
#include <stdexcept>

namespace gpumem::launcher {

// The call's attributes or buffers break a rule.
class InvalidLaunch : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The CUDA driver is missing, or refused a call.
class DriverError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class Error = InvalidLaunch, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace gpumem::launcher
