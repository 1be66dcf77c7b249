#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gpumem::launcher {

// The call's attributes or buffers break a rule.
class InvalidLaunch : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The driver had no room, and may have later. Its other refusals are plain runtime errors.
class OutOfMemory : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A launch came before its device was prepared for it. XLA's order of stages rules that out.
class NotPrepared : public std::logic_error {
 public:
  NotPrepared() : std::logic_error("XLA did not run the call's prepare stage on this device") {}
};

// For quoting an attribute, which may hold any bytes. Python cannot show a message that is not
// UTF-8.
inline std::string printable(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= ' ' && byte <= '~') {
      text += static_cast<char>(byte);
    } else {
      text += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return text;
}

template <class Error = InvalidLaunch, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace gpumem::launcher
