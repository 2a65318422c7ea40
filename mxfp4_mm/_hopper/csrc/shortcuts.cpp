// The host's side of a repeated `gemm` call, as a Python module. shortcuts.py says what it is for.
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <optional>

#include "call.cuh"

namespace {

namespace py = pybind11;
using at::Tensor;

// All that the checks and the choice of a plan depend on.
typedef std::array<int64_t, 12> Key;

struct Shortcut {
  Launcher* launch;
  Call call;  // with sizes, and no addresses
  size_t scratch_bytes;
  c10::Allocator* allocator;  // these two make C in less time than `at::empty` takes
  c10::DispatchKey backend;
};

constexpr size_t MOST_KEPT = 1 << 16;  // a server sees a new key with each new m
constexpr uintptr_t ALIGNMENT = 16;    // bytes, of what the kernels load and store

// Whether a mode, a tracer, a transform or the profiler expects to see the op.
bool watched() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return !c10::default_included_set.isSupersetOf(included) ||
         at::impl::torch_function_mode_enabled() || at::hasCallbacks();
}

// The tensor, if a kernel can take its address for its values; or else null.
const Tensor* plain(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const Tensor& x = THPVariable_Unpack(object.ptr());
  const c10::DispatchKeySet keys =
      x.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
      c10::autocast_dispatch_keyset;
  const bool usable = keys.highestFunctionalityKey() == c10::DispatchKey::Dense &&
                      x.is_contiguous() && x.dim() > 0 && x.numel() > 0 &&
                      uintptr_t(x.const_data_ptr()) % ALIGNMENT == 0;
  return usable ? &x : nullptr;
}

std::optional<Key> key_of(const Tensor* a, const Tensor* b, const Tensor* scales,
                          py::handle activations, py::handle exact) {
  if (!a || !b || !scales || !PyUnicode_CheckExact(activations.ptr()) || !PyBool_Check(exact.ptr()))
    return {};
  auto named = [&](const char* name) {
    return PyUnicode_CompareWithASCIIString(activations.ptr(), name) == 0;
  };
  const bool rounded = named("mxfp4");
  const c10::Device device = a->device();
  if (!(rounded || named("bf16")) || a->scalar_type() != at::kBFloat16 || b->dim() != 2 ||
      scales->dim() != 2 || b->device() != device || scales->device() != device)
    return {};
  return Key{a->numel(), a->size(-1), b->size(0), b->size(1), scales->size(0), scales->size(1),
             int64_t(b->scalar_type()), int64_t(scales->scalar_type()), int64_t(device.type()),
             device.index(), rounded, exact.ptr() == Py_True};
}

bool fits(const Tensor* x, at::IntArrayRef shape, c10::Device device) {
  return x && x->scalar_type() == at::kBFloat16 && x->device() == device && x->sizes() == shape;
}

const char* address(const Tensor* x) { return x ? (const char*)x->const_data_ptr() : nullptr; }

// Whether a kernel may write `out` while it reads the inputs.
bool is_free(const Tensor* out, std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* x : inputs)
    if (x && address(out) < address(x) + x->nbytes() && address(x) < address(out) + out->nbytes())
      return false;
  return !out->requires_grad();
}

// The GIL guards these.
std::map<Key, Shortcut> kept;
PyObject* find_stream;  // from a device's index to the address of its current stream

CUstream_st* address_of(c10::Stream current) {
  static std::optional<c10::Stream> last;
  static uintptr_t address;
  if (last != current) {
    address = py::handle(find_stream)(int(current.device_index())).cast<uintptr_t>();
    last = current;
  }
  return (CUstream_st*)address;
}

void keep(py::handle a_, py::handle b_, py::handle scales_, py::handle activations,
          py::handle exact, uintptr_t launcher, std::string_view packed, size_t scratch_bytes) {
  const Tensor *a = plain(a_), *b = plain(b_), *scales = plain(scales_);
  const auto key = key_of(a, b, scales, activations, exact);
  if (!key) return;
  Shortcut shortcut{(Launcher*)launcher, {}, scratch_bytes,
                    at::empty({0}, a->options()).storage().allocator(),
                    a->options().computeDispatchKey()};
  packed.copy((char*)&shortcut.call, sizeof(Call));
  if (kept.size() >= MOST_KEPT) kept.clear();
  kept[*key] = shortcut;
}

// Undefined if the call must go the long way.
Tensor product(py::handle a_, py::handle b_, py::handle scales_, py::handle out_, py::handle bias_,
               py::handle activations, py::handle exact) {
  if (watched()) return {};
  const Tensor *a = plain(a_), *b = plain(b_), *scales = plain(scales_);
  const auto key = key_of(a, b, scales, activations, exact);
  const auto found = key ? kept.find(*key) : kept.end();
  if (found == kept.end()) return {};
  auto [launch, call, scratch_bytes, allocator, backend] = found->second;

  const c10::Device device = a->device();
  at::DimVector shape(a->sizes());
  shape.back() = call.n;
  const Tensor *out = plain(out_), *bias = plain(bias_);
  if (!bias_.is_none() && !fits(bias, shape.back(), device)) return {};
  if (!out_.is_none() && !(fits(out, shape, device) && is_free(out, {a, b, scales, bias})))
    return {};
  const c10::impl::VirtualGuardImpl devices(device.type());
  if (devices.getDevice() != device) return {};
  call.a = address(a), call.b = address(b), call.scales = address(scales);
  call.bias = address(bias), call.stream = address_of(devices.getStream(device));

  try {
    const py::gil_scoped_release others_may_run;  // a launch waits if the GPU's queue is full
    const Tensor c = out ? *out : Tensor(at::detail::empty_generic(
        shape, allocator, c10::DispatchKeySet(backend), at::kBFloat16, {}));
    // Once it is freed, only later work on this stream can be given the scratch.
    const auto scratch = scratch_bytes ? allocator->allocate(scratch_bytes) : c10::DataPtr();
    call.c = (char*)c.mutable_data_ptr(), call.scratch = (char*)scratch.get();
    const char* error = launch(&call);
    TORCH_CHECK(!error, "gemm's kernel failed to launch: ", error);
    if (out && !c.is_inference()) c.unsafeGetTensorImpl()->bump_version();  // torch saw no write
    return c;
  } catch (const c10::OutOfMemoryError&) {
    return {};
  }
}

// Python calls this directly, as pybind11's dispatch would show in the time.
PyObject* multiply(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 7, "multiply takes 7 arguments");
  return THPVariable_Wrap(
      product(given[0], given[1], given[2], given[3], given[4], given[5], given[6]));
  END_HANDLE_TH_ERRORS
}

}  // namespace

PYBIND11_MODULE(shortcuts, module) {
  static PyMethodDef direct[] = {{"multiply", (PyCFunction)(void*)multiply, METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), direct)) throw py::error_already_set();
  module.def("keep", keep);
  module.def("forget", [] { kept.clear(); });
  module.def("find_streams_with", [](py::object find) { find_stream = find.release().ptr(); });
}
