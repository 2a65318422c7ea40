// The stand-in for torch's C++ tensors. A Tensor holds the Python tensor, and every operation is
// Python's. torch's own headers take several times as long to compile, need the system's C++
// library, and in a build without ROCm know of no GPU.
#pragma once

#include <emulator/c10.h>

namespace emulator {

// Whatever an operation takes: a number, a tensor, options, a list in braces, or nothing.
struct Argument {
  Argument() = default;
  template <class T> Argument(const T& value) : value(Object::of(value)) {}
  Argument(std::initializer_list<Argument> items) : value(list_of(items)) {}
  Object value;
};

template <class T, class = void> constexpr bool is_element = false;
template <class T> constexpr bool is_element<T, std::void_t<decltype(c10::CppTypeToScalarType<T>::value)>> = true;

template <> struct Convert<Argument> {
  static Object to_python(const Argument& argument) { return argument.value; }
};

}  // namespace emulator

#define EMULATOR_PARAMETERS                                                            \
  emulator::Argument a = {}, emulator::Argument b = {}, emulator::Argument c = {},     \
  emulator::Argument d = {}, emulator::Argument e = {}

// The operations that are both a method and a function, only a method, and only a function.
#define EMULATOR_OPERATIONS(DO)                                                                    \
  DO(abs) DO(add) DO(amax) DO(amin) DO(as_strided) DO(bitwise_and) DO(bitwise_or) DO(bmm)          \
  DO(clamp) DO(clamp_max) DO(clamp_min) DO(clone) DO(div) DO(exp) DO(exp2) DO(flatten) DO(floor)   \
  DO(gather) DO(index_select) DO(log2) DO(matmul) DO(maximum) DO(mean) DO(minimum) DO(mm) DO(mul)  \
  DO(narrow) DO(neg) DO(permute) DO(repeat_interleave) DO(reshape) DO(round) DO(select) DO(slice)  \
  DO(squeeze) DO(sub) DO(sum) DO(t) DO(transpose) DO(unsqueeze) DO(addmm) DO(argmax) DO(cumsum)    \
  DO(log) DO(pow) DO(relu) DO(rsqrt) DO(sigmoid) DO(softmax) DO(sqrt) DO(tanh) DO(tril) DO(triu)
#define EMULATOR_METHODS(DO)                                                                       \
  DO(add_) DO(contiguous) DO(copy_) DO(cpu) DO(cuda) DO(detach) DO(expand) DO(fill_) DO(mul_)      \
  DO(new_empty) DO(new_full) DO(new_ones) DO(new_zeros) DO(repeat) DO(resize_) DO(to) DO(type_as)  \
  DO(index) DO(index_put_) DO(view) DO(view_as) DO(zero_) DO(clamp_) DO(div_) DO(sub_)
#define EMULATOR_FUNCTIONS(DO)                                                                     \
  DO(arange) DO(cat) DO(constant_pad_nd) DO(empty) DO(empty_like) DO(empty_strided) DO(full)       \
  DO(full_like) DO(ones) DO(ones_like) DO(rand) DO(randn) DO(stack) DO(tensor) DO(where) DO(zeros) \
  DO(zeros_like) DO(eye) DO(randint)

namespace at {

using namespace c10;

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(emulator::Object tensor) : held(tensor) {}

  bool defined() const { return held.get(); }
  void reset() { held = {}; }
  const emulator::Object& python() const {
    TORCH_CHECK(defined(), "the tensor is undefined");
    return held;
  }

  IntArrayRef sizes() const { return kept("size"); }
  IntArrayRef strides() const { return kept("stride"); }
  int64_t size(int64_t dim) const { return ask<int64_t>("size", dim); }
  int64_t stride(int64_t dim) const { return ask<int64_t>("stride", dim); }
  int64_t dim() const { return ask<int64_t>("dim"); }
  int64_t ndimension() const { return dim(); }
  int64_t numel() const { return defined() ? ask<int64_t>("numel") : 0; }
  int64_t storage_offset() const { return ask<int64_t>("storage_offset"); }
  int64_t element_size() const { return ask<int64_t>("element_size"); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * element_size(); }
  bool is_contiguous(MemoryFormat = {}) const { return ask<bool>("is_contiguous"); }
  int64_t _version() const { return python().attribute("_version").as<int64_t>(); }
  bool is_floating_point() const { return ask<bool>("is_floating_point"); }
  bool is_same(const Tensor& other) const { return held.get() == other.held.get(); }
  bool equal(const Tensor& other) const { return ask<bool>("equal", other.python()); }
  template <class T> T item() const { return ask<T>("item"); }

  ScalarType scalar_type() const { return python().attribute("dtype").as<ScalarType>(); }
  ScalarType dtype() const { return scalar_type(); }
  bool is_cuda() const { return emulator::bindings("is_cuda", python()).as<bool>(); }
  bool is_cpu() const { return !is_cuda(); }
  Device type() const { return device(); }
  Device device() const { return is_cuda() ? Device(kCUDA, 0) : Device(kCPU); }
  DeviceIndex get_device() const { return device().index(); }
  TensorOptions options() const { return TensorOptions(dtype()).device(device()); }

  void* data_ptr() const { return (void*)emulator::bindings("address", python()).as<size_t>(); }
  template <class T> T* data_ptr() const {
    static_assert(emulator::is_element<std::remove_const_t<T>>,
                  "torch has data_ptr<T> for its own types only, such as at::BFloat16 and at::Half");
    const ScalarType wanted = CppTypeToScalarType<std::remove_const_t<T>>::value;
    TORCH_CHECK(wanted == dtype(), "expected scalar type ", wanted, " but found ", dtype());
    return static_cast<T*>(data_ptr());
  }
  template <class T> T* data() const { return data_ptr<T>(); }
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return data_ptr(); }
  template <class T> T* mutable_data_ptr() const { return data_ptr<T>(); }
  template <class T> const T* const_data_ptr() const { return data_ptr<T>(); }

#define EMULATOR_ACCESSOR(name, ...)                                                              \
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class I = int64_t> \
  auto name() const {                                                                             \
    TORCH_CHECK(dim() == N, "TensorAccessor expected ", N, " dims but tensor has ", dim());       \
    return __VA_ARGS__(data_ptr<T>(), sizes().data(), strides().data());                          \
  }
  EMULATOR_ACCESSOR(accessor, TensorAccessor<T, N>)
  EMULATOR_ACCESSOR(generic_packed_accessor, GenericPackedTensorAccessor<T, N, Traits, I>)
  EMULATOR_ACCESSOR(packed_accessor32, PackedTensorAccessor32<T, N, Traits>)
  EMULATOR_ACCESSOR(packed_accessor64, PackedTensorAccessor64<T, N, Traits>)

#define EMULATOR_METHOD(name) \
  Tensor name(EMULATOR_PARAMETERS) const { return Tensor(emulator::bindings("call", python(), #name, a, b, c, d, e)); }
  EMULATOR_OPERATIONS(EMULATOR_METHOD)
  EMULATOR_METHODS(EMULATOR_METHOD)
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor operator[](int64_t index) const { return select(0, index); }

 private:
  template <class T, class... A> T ask(const char* method, const A&... arguments) const {
    return python().attribute(method)(arguments...).template as<T>();
  }

  // An IntArrayRef owns nothing.
  IntArrayRef kept(const char* method) const {
    static auto& all = *new std::set<std::vector<int64_t>>;
    emulator::Gil gil;
    return *all.insert(ask<std::vector<int64_t>>(method)).first;
  }

  emulator::Object held;
};

}  // namespace at

template <> struct emulator::Convert<at::Tensor> {
  static Object to_python(const at::Tensor& tensor) {
    return tensor.defined() ? tensor.python() : Object::none();
  }
  static at::Tensor from_python(const Object& value) {
    return at::Tensor(bindings("require", "tensor", value));
  }
};

namespace at {

using TensorList = ArrayRef<Tensor>;

#define EMULATOR_FUNCTION(name)                                                             \
  inline Tensor name(EMULATOR_PARAMETERS) {                                                 \
    return Tensor(emulator::bindings("call", emulator::Object::none(), #name, a, b, c, d, e)); \
  }
// These take a tensor first, so that `using namespace at` leaves the C library's abs alone.
#define EMULATOR_OPERATION(name) \
  inline Tensor name(const Tensor& self, EMULATOR_PARAMETERS) { return self.name(a, b, c, d, e); }
#define EMULATOR_INTO(name)                                                        \
  inline Tensor& name##_out(Tensor& out, const Tensor& self, EMULATOR_PARAMETERS) { \
    return out.copy_(self.name(a, b, c, d, e)), out;                               \
  }
EMULATOR_FUNCTIONS(EMULATOR_FUNCTION)
EMULATOR_OPERATIONS(EMULATOR_OPERATION)
EMULATOR_INTO(add) EMULATOR_INTO(matmul) EMULATOR_INTO(mm) EMULATOR_INTO(sum)

#define EMULATOR_SIGN(sign, name, reflected)                                                               \
  inline Tensor operator sign(const Tensor& x, emulator::Argument y) { return x.name(y); }                \
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>                                    \
  Tensor operator sign(T x, const Tensor& y) { return Tensor(y.python().attribute(reflected)(x)); }        \
  inline Tensor operator sign##=(const Tensor& x, emulator::Argument y) { return x.name##_(y); }
EMULATOR_SIGN(+, add, "__radd__") EMULATOR_SIGN(-, sub, "__rsub__") EMULATOR_SIGN(*, mul, "__rmul__") EMULATOR_SIGN(/, div, "__rtruediv__")
inline Tensor operator-(const Tensor& x) { return x.neg(); }

inline Tensor from_blob(void* data, EMULATOR_PARAMETERS) {
  return Tensor(emulator::bindings("call", emulator::Object::none(), "from_blob", size_t(data), a, b, c));
}

namespace detail {
inline Tensor empty_cuda(IntArrayRef sizes, ScalarType type, optional<Device>, optional<MemoryFormat>) {
  return empty(sizes, dtype(type).device(kCUDA));
}
}  // namespace detail

inline optional<Device> device_of(const Tensor& tensor) { return tensor.device(); }

namespace indexing {
constexpr auto None = std::nullopt;
constexpr const char* Ellipsis = "...";
inline emulator::Object Slice(optional<int64_t> start = None, optional<int64_t> stop = None,
                              optional<int64_t> step = None) {
  return emulator::bindings("call", None, "Slice", start, stop, step);
}
}  // namespace indexing

}  // namespace at

namespace torch {

using namespace at;
using Dtype = ScalarType;
using NoGradGuard = Guard;

constexpr Dtype kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr Dtype kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr Dtype kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong;
constexpr Dtype kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;

}  // namespace torch
