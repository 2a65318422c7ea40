// torch's own dtypes, devices and accessors, and the stand-in for its options.
#pragma once

#include <emulator/conversions.h>
#include <emulator/errors.h>
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <c10/util/Half.h>
#include <c10/util/BFloat16.h>

// For a GPU, torch's complex numbers would need rocThrust.
#pragma push_macro("__HIPCC__")
#undef __HIPCC__
#include <c10/util/complex.h>
#pragma pop_macro("__HIPCC__")

#include <ATen/Dispatch.h>
#include <ATen/core/TensorAccessor.h>
#include <c10/core/Device.h>

// Programs count on these coming with torch's headers.
#include <algorithm>
#include <cassert>
#include <cfloat>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

namespace c10 {

using std::nullopt;
using std::optional;

// These three are in torch's library. There is one GPU.
inline Device::Device(const std::string& name) : Device(name == "cpu" ? Device(kCPU) : Device(kCUDA, 0)) {}
inline std::string Device::str() const { return is_cpu() ? "cpu" : "cuda:0"; }
inline std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.str(); }

enum Layout { kStrided };
enum class MemoryFormat { Contiguous };

struct TensorOptions {
  optional<ScalarType> chosen_dtype;
  optional<Device> chosen_device;
  bool pinned = false;

  TensorOptions() = default;
  TensorOptions(ScalarType type) : chosen_dtype(type) {}
  TensorOptions(Device device) : chosen_device(device) {}
  TensorOptions(DeviceType type) : chosen_device(type) {}
  TensorOptions dtype(ScalarType type) const { auto made = *this; return made.chosen_dtype = type, made; }
  template <class T> TensorOptions dtype() const { return dtype(CppTypeToScalarType<T>::value); }
  TensorOptions device(Device device) const { auto made = *this; return made.chosen_device = device, made; }
  template <class... A> TensorOptions device(A... parts) const { return device(Device(parts...)); }
  TensorOptions pinned_memory(bool on) const { auto made = *this; return made.pinned = on, made; }
  TensorOptions layout(Layout) const { return *this; }
  TensorOptions memory_format(MemoryFormat) const { return *this; }
  TensorOptions requires_grad(bool) const { return *this; }
  ScalarType dtype() const { return chosen_dtype.value_or(kFloat); }
  Device device() const { return chosen_device.value_or(kCPU); }
};

inline TensorOptions dtype(ScalarType type) { return type; }
template <class T> TensorOptions dtype() { return CppTypeToScalarType<T>::value; }
inline TensorOptions device(Device device) { return device; }

struct Guard { template <class... A> Guard(const A&...) {} };  // there is nothing to switch
using DeviceGuard = Guard;
using OptionalDeviceGuard = Guard;
using InferenceMode = Guard;

}  // namespace c10

namespace emulator {

// What holds an argument's value during a call.
template <class T> struct Owner { using Type = T; };

template <class T> struct Convert<c10::ArrayRef<T>> {
  static Object to_python(c10::ArrayRef<T> items) { return list_of(items); }
};
template <class T> struct Owner<c10::ArrayRef<T>> { using Type = std::vector<T>; };

template <> struct Convert<c10::ScalarType> {
  static Object to_python(c10::ScalarType type) { return bindings("dtype", c10::toString(type)); }
  static c10::ScalarType from_python(const Object& value) {
    const auto name = bindings("name_in_cpp", bindings("require", "dtype", value)).as<std::string>();
    for (int type = 0; type < c10::NumScalarTypes; ++type)
      if (name == c10::toString(c10::ScalarType(type))) return c10::ScalarType(type);
    return bindings("lack", name).as<c10::ScalarType>();
  }
};

template <> struct Convert<c10::TensorOptions> {
  static Object to_python(const c10::TensorOptions& options) {
    const auto& device = options.chosen_device;
    const Object name = device ? Object::of(device->str()) : Object::none();
    return bindings("options", options.chosen_dtype, name, options.pinned);
  }
};
template <> struct Convert<c10::MemoryFormat> {
  static Object to_python(c10::MemoryFormat) { return bindings("contiguous_format"); }
};
template <> struct Convert<c10::Device> : Convert<c10::TensorOptions> {};
template <> struct Convert<c10::DeviceType> : Convert<c10::TensorOptions> {};

}  // namespace emulator
