// The stand-ins for the two headers that keep torch's dtypes and accessors from standing alone.
#pragma once

#include <c10/macros/Macros.h>

#include <iostream>
#include <sstream>
#include <vector>

namespace c10 {

struct Error : std::runtime_error { using runtime_error::runtime_error; };

template <class... Parts> std::string str(const Parts&... parts) {
  std::ostringstream text;
  static_cast<void>((text << ... << parts));
  return text.str();
}

// Unlike torch's, it owns its items.
template <class T> struct ArrayRef : std::vector<T> {
  using std::vector<T>::vector;
  ArrayRef(const std::vector<T>& items) : std::vector<T>(items) {}
  ArrayRef(const T* items, size_t count) : std::vector<T>(items, items + count) {}
  std::vector<T> vec() const { return *this; }
  bool equals(const ArrayRef& other) const { return vec() == other.vec(); }
};
using IntArrayRef = ArrayRef<int64_t>;

inline std::ostream& operator<<(std::ostream& out, const IntArrayRef& sizes) {
  out << '[';
  for (size_t i = 0; i < sizes.size(); ++i) out << (i ? ", " : "") << sizes[i];
  return out << ']';
}

}  // namespace c10

#define TORCH_CHECK(condition, ...)                                                             \
  if (!(condition)) {                                                                           \
    const std::string why = c10::str("", ##__VA_ARGS__);                                        \
    throw c10::Error(why.empty() ? "Expected " #condition " to be true, but got false." : why); \
  }
#define TORCH_CHECK_EQ(x, y) TORCH_CHECK((x) == (y))
#define TORCH_CHECK_NE(x, y) TORCH_CHECK((x) != (y))
#define TORCH_CHECK_LT(x, y) TORCH_CHECK((x) < (y))
#define TORCH_CHECK_LE(x, y) TORCH_CHECK((x) <= (y))
#define TORCH_CHECK_GT(x, y) TORCH_CHECK((x) > (y))
#define TORCH_CHECK_GE(x, y) TORCH_CHECK((x) >= (y))
#define TORCH_CHECK_INDEX TORCH_CHECK
#define TORCH_CHECK_NOT_IMPLEMENTED TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define AT_ASSERT TORCH_CHECK
#define AT_ASSERTM TORCH_CHECK
#define AT_ERROR(...) throw c10::Error(c10::str(__VA_ARGS__))
#define TORCH_WARN(...) (std::cerr << c10::str(__VA_ARGS__) << '\n')
