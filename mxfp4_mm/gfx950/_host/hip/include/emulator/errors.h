// The stand-in for torch's errors, without which its dtypes and accessors need no library.
#pragma once

#include <c10/macros/Macros.h>

#include <iostream>
#include <sstream>
#include <stdexcept>

namespace c10 {

struct Error : std::runtime_error { using runtime_error::runtime_error; };

template <class... Parts> std::string str(const Parts&... parts) {
  std::ostringstream text;
  static_cast<void>((text << ... << parts));
  return text.str();
}

[[noreturn]] inline void fail(const std::string& why, const char* condition) {
  throw Error(why.empty() ? str("Expected ", condition, " to be true, but got false.") : why);
}

}  // namespace c10

#define TORCH_CHECK(condition, ...) \
  if (!(condition)) { c10::fail(c10::str("", ##__VA_ARGS__), #condition); }
#define TORCH_CHECK_EQ(x, y) TORCH_CHECK((x) == (y))
#define TORCH_CHECK_NE(x, y) TORCH_CHECK((x) != (y))
#define TORCH_CHECK_LT(x, y) TORCH_CHECK((x) < (y))
#define TORCH_CHECK_LE(x, y) TORCH_CHECK((x) <= (y))
#define TORCH_CHECK_GT(x, y) TORCH_CHECK((x) > (y))
#define TORCH_CHECK_GE(x, y) TORCH_CHECK((x) >= (y))
#define TORCH_CHECK_INDEX TORCH_CHECK
#define TORCH_CHECK_VALUE TORCH_CHECK
#define TORCH_CHECK_NOT_IMPLEMENTED TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...)
#define AT_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ERROR(...) throw c10::Error(c10::str(__VA_ARGS__))
#define TORCH_WARN(...) (std::cerr << c10::str(__VA_ARGS__) << '\n')
