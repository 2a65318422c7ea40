// The stand-in for pybind11's modules and torch's operator libraries: both bind free functions.
#pragma once

#include <emulator/tensor.h>

namespace pybind11 {

struct arg {
  explicit arg(const char* name) : name(name) {}
  template <class T> arg operator=(const T& value) const {
    arg made(name);
    return made.default_value = emulator::Object::of(value), made;
  }
  const char* name;
  emulator::Object default_value;
};

// Any Python object. pybind11's narrower types check what they are given, and these do not.
class object {
 public:
  object() = default;
  explicit object(emulator::Object value) : value(value) {}
  template <class T> T cast() const { return value.as<T>(); }
  bool is_none() const { return value.is_none(); }
  size_t size() const { return value.length(); }
  object attr(const char* name) const { return object(value.attribute(name)); }
  object operator[](long index) const { return object(value.item(index)); }
  template <class... A> object operator()(const A&... arguments) const { return object(value(arguments...)); }

  emulator::Object value;
};
using handle = object;
using function = object;
using sequence = object;
using list = object;
using tuple = object;

inline object none() { return object(emulator::Object::none()); }
template <class T> T cast(const object& value) { return value.cast<T>(); }
template <class T> object cast(const T& value) { return object(emulator::Object::of(value)); }
template <class... A> tuple make_tuple(const A&... items) { return cast(std::tuple(items...)); }
struct bytes : std::string { using std::string::string; bytes(const std::string& data) : std::string(data) {} };

// Kernels run in the calling thread, so the GIL may as well stay.
struct gil_scoped_release {};
template <class...> struct call_guard {};

namespace literals {
inline arg operator""_a(const char* name, size_t) { return arg(name); }
}

}  // namespace pybind11

namespace py = pybind11;

namespace emulator {

template <> struct Convert<py::object> {
  static Object to_python(const py::object& object) { return object.value; }
  static py::object from_python(const Object& value) { return py::object(value); }
};

template <> struct Convert<py::bytes> : Convert<std::string> {
  static Object to_python(const py::bytes& data) {
    return Object::make(PyBytes_FromStringAndSize, data.data(), long(data.size()));
  }
};

// Runs C++ for Python, which gets a new reference, or null and an exception.
template <class Function> PyObject* for_python(Function function) {
  try {
    return function().release();
  } catch (const PythonError& raised) {
    PyErr_SetObject(raised.error.attribute("__class__").get(), raised.error.get());
  } catch (const std::exception& thrown) {
    PyErr_SetObject(PyExc_RuntimeError, Object::of(thrown.what()).get());
  } catch (...) {
    PyErr_SetObject(PyExc_RuntimeError, Object::of("Caught an unknown exception!").get());
  }
  return nullptr;
}

template <class Result, class... A>
PyObject* call_with_list(const std::function<Result(A...)>* function, PyObject* list) {
  return for_python([&] {
    auto values = Object::share(list).as<std::tuple<typename Owner<std::decay_t<A>>::Type...>>();
    const auto call = [&](auto&... value) -> Result { return (*function)(static_cast<A>(value)...); };
    if constexpr (std::is_void_v<Result>) return std::apply(call, values), Object::none();
    else return Object::of(std::apply(call, values));
  });
}

template <class Result, class... A, class... Extra>
void define(const Object& owner, const std::string& name, std::function<Result(A...)> function,
            const Extra&... extras) {
  std::vector<std::string> names;
  std::vector<Object> defaults;
  [[maybe_unused]] const auto note = [&](const auto& extra) {
    if constexpr (std::is_same_v<decltype(extra), const py::arg&>) {
      names.push_back(extra.name);
      if (extra.default_value.get()) defaults.push_back(extra.default_value);
    }
  };
  (note(extras), ...);
  const auto thunk = size_t(&call_with_list<Result, A...>);
  bindings("define", owner, name, thunk, size_t(new auto(function)), sizeof...(A), names, defaults);
}

}  // namespace emulator

namespace pybind11 {

class module_ {
 public:
  explicit module_(emulator::Object module) : module(module) {}
  template <class Function, class... Extra>
  module_& def(const char* name, Function function, const Extra&... extras) {
    return emulator::define(module, name, std::function(function), extras...), *this;
  }
  std::string& doc() { return text; }

 private:
  emulator::Object module;
  std::string text;
};
using module = module_;

}  // namespace pybind11

namespace torch {

template <class Function> Function wrap_pybind_function(Function function) { return function; }

class Library {
 public:
  Library(const char* space, const char* key, void (*fill)(Library&)) : space(space), key(key) { fill(*this); }
  Library& def(const char* schema) { return emulator::bindings("declare", space, schema), *this; }
  template <class Function> Library& def(const char* name, Function function) { return add(name, "def", function); }
  template <class Function> Library& impl(const char* name, Function function) { return add(name, key, function); }
  template <class Function> Library& impl(const char* name, DeviceType type, Function function) {
    return add(name, type == kCPU ? "CPU" : "CUDA", function);
  }

 private:
  template <class Function> Library& add(const char* name, const char* key, Function function) {
    const auto [owner, slot] = emulator::bindings("implement", space, name, key).as<std::tuple<py::object, std::string>>();
    return emulator::define(owner.value, slot, std::function(function)), *this;
  }
  const char *space, *key;
};

}  // namespace torch

#define PYBIND11_MODULE(name, variable)                                 \
  static void emulator_fill_module(py::module_&);                       \
  extern "C" PyObject* emulator_define_module(PyObject* python) {       \
    return emulator::for_python([&] {                                   \
      py::module_ module(emulator::Object::share(python));              \
      return emulator_fill_module(module), emulator::Object::none();    \
    });                                                                 \
  }                                                                     \
  void emulator_fill_module(py::module_& variable)

#define TORCH_FN(function) function
#define TORCH_LIBRARY_IMPL(name, key, variable)                                    \
  static void emulator_fill_##name##_##key(torch::Library&);                       \
  static torch::Library emulator_##name##_##key(#name, #key, emulator_fill_##name##_##key); \
  void emulator_fill_##name##_##key(torch::Library& variable)
#define TORCH_LIBRARY(name, variable) TORCH_LIBRARY_IMPL(name, library, variable)
#define TORCH_LIBRARY_FRAGMENT(name, variable) TORCH_LIBRARY_IMPL(name, fragment, variable)
