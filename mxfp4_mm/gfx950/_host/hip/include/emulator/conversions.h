// Numbers and the standard library's containers, to and from Python.
#pragma once

#include <emulator/python.h>

#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace emulator {

template <> struct Convert<bool> {
  static Object to_python(bool value) { return Object::make(PyBool_FromLong, long(value)); }
  static bool from_python(const Object& value) {
    const Object number = bindings("require", "number", value);
    Gil gil;
    return PyObject_IsTrue(number.get());
  }
};

template <class T> struct Convert<T, std::enable_if_t<std::is_integral_v<T>>> {
  static Object to_python(T value) {
    return Object::make(Py_BuildValue, std::is_signed_v<T> ? "L" : "K", (long long)value);
  }
  static T from_python(const Object& value) {
    const Object bits = bindings("integer", value, 8 * sizeof(T), std::is_signed_v<T>);
    Gil gil;
    return T(PyLong_AsUnsignedLongLongMask(bits.get()));
  }
};

template <class T> struct Convert<T, std::enable_if_t<std::is_floating_point_v<T>>> {
  static Object to_python(T value) { return Object::make(Py_BuildValue, "d", double(value)); }
  static T from_python(const Object& value) {
    const Object number = bindings("require", "number", value).attribute("__float__")();
    Gil gil;
    return PyFloat_AsDouble(number.get());
  }
};

template <> struct Convert<std::nullopt_t> {
  static Object to_python(std::nullopt_t) { return Object::none(); }
};

template <class T> struct Convert<std::optional<T>> {
  static Object to_python(const std::optional<T>& value) {
    return value ? Object::of(*value) : Object::none();
  }
  static std::optional<T> from_python(const Object& value) {
    if (value.is_none()) return std::nullopt;
    return value.as<T>();
  }
};

template <class Range> Object list_of(const Range& items) {
  Object list = Object::make(PyList_New, 0L);
  for (const auto& item : items) list.append(Object::of(item));
  return list;
}

template <class T> struct Convert<std::vector<T>> {
  static Object to_python(const std::vector<T>& items) { return list_of(items); }
  static std::vector<T> from_python(const Object& value) {
    std::vector<T> items;
    const long count = bindings("require", "sequence", value).length();
    for (long i = 0; i < count; ++i) items.push_back(value.item(i).as<T>());
    return items;
  }
};

template <class Tuple, class... T> struct ConvertTuple {
  static Object to_python(const Tuple& items) {
    Object list = Object::make(PyList_New, 0L);
    std::apply([&](const T&... item) { (list.append(Object::of(item)), ...); }, items);
    return Object::make(PySequence_Tuple, list.get());
  }
  static Tuple from_python(const Object& value) {
    long next = 0;
    return {value.item(next++).as<T>()...};
  }
};
template <class... T> struct Convert<std::tuple<T...>> : ConvertTuple<std::tuple<T...>, T...> {};
template <class T, class U> struct Convert<std::pair<T, U>> : ConvertTuple<std::pair<T, U>, T, U> {};

}  // namespace emulator
