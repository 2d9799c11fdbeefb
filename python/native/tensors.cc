#include "moed/python/native/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <unordered_map>

#include "moed/python/native/devices.h"

namespace moed::python {

// The layout that DLPack 1.3 fixes for DLPackExchangeAPI.
struct Framework::ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* previous_version;
  void* allocate_managed;
  void* managed_from_object;
  void* managed_to_object;
  int (*tensor_from_object)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

namespace {

DType FromDlpack(const nb::dlpack::dtype& dtype) {
  for (const DTypeInfo& info : kOpDTypes) {
    if (dtype.code == static_cast<uint8_t>(info.encoding) && dtype.bits == info.bits &&
        dtype.lanes == info.lanes) {
      return info.dtype;
    }
  }
  return DType::kNone;
}

bool IsRowMajor(const nb::dlpack::dltensor& tensor) {
  if (tensor.strides == nullptr) return true;
  bool matches = true;
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    matches = matches && (tensor.shape[axis] == 1 || tensor.strides[axis] == expected);
    expected *= tensor.shape[axis];
  }
  return matches || expected == 0;
}

Shape RowMajorStrides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

[[noreturn]] void RefuseDType(const char* field, nb::handle tensor) {
  const nb::object name = Own(PyObject_Str(nb::getattr(tensor, "dtype").ptr()));
  Raise(PyExc_ValueError, field, ": has dtype ", std::string(TextOf(name)), ", which no op takes");
}

View FromDlpack(const char* field, const nb::dlpack::dltensor& tensor, DType dtype) {
  Device device;
  if (tensor.device.device_type == nb::device::cuda::value) {
    device = {DeviceKind::kCuda, tensor.device.device_id};
  } else if (tensor.device.device_type != nb::device::cpu::value) {
    Raise(PyExc_ValueError, field, ": is on DLPack device type ", tensor.device.device_type,
          "; expected the CPU or CUDA");
  }
  const Shape shape(std::span<const int64_t>(tensor.shape, tensor.ndim));
  return {Tensor(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, dtype, shape), device,
          IsRowMajor(tensor)};
}

}  // namespace

DType DTypeNamed(std::string_view name) {
  const auto found = std::ranges::find(kOpDTypes, name, &DTypeInfo::python_name);
  return found == kOpDTypes.end() ? DType::kNone : found->dtype;
}

nb::object ShapeTuple(const Shape& shape) {
  nb::object tuple = Own(PyTuple_New(shape.rank()));
  for (int axis = 0; axis < shape.rank(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, Own(PyLong_FromLongLong(shape[axis])).release().ptr());
  }
  return tuple;
}

std::string Device::ToString() const {
  return kind == DeviceKind::kCpu ? "cpu" : absl::StrCat("cuda:", index);
}

const Framework& Framework::Of(const char* field, nb::handle tensor) {
  // Guarded by the GIL, and never destroyed, since the interpreter is gone by then.
  static auto& known = *new std::unordered_map<PyObject*, Framework>;
  const nb::handle type = tensor.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  nb::object description = nb::module_::import_("moed._frameworks").attr("framework_of")(type);
  if (description.is_none()) {
    Raise(PyExc_TypeError, field, ": is a ", TypeOf(tensor),
          "; expected a NumPy array or a PyTorch tensor");
  }
  return known.try_emplace(type.inc_ref().ptr(), std::move(description)).first->second;
}

Framework::Framework(nb::object description)
    : description_(std::move(description)),
      empty_(description_.attr("empty")),
      quick_empty_on_cpu_(description_.attr("quick_empty")[0]),
      quick_empty_on_cuda_(description_.attr("quick_empty")[1]),
      is_negated_(description_.attr("is_negated")),
      is_grad_enabled_(description_.attr("is_grad_enabled")),
      recorders_(description_.attr("recorders")),
      overrides_ops_(nb::cast<bool>(description_.attr("overrides_ops"))) {
  const nb::object capsule = description_.attr("exchange_api");
  if (capsule.is_none()) return;
  exchange_ = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange_ == nullptr) throw nb::python_error();
  if (exchange_->major_version != 1) {
    Raise(PyExc_RuntimeError, "PyTorch has DLPack ", exchange_->major_version, "; expected 1");
  }
}

View Framework::ViewOf(const char* field, nb::handle tensor) const {
  if (exchange_ != nullptr) {
    nb::dlpack::dltensor exported;
    if (exchange_->tensor_from_object(tensor.ptr(), &exported) != 0) {
      const nb::python_error error;
      const nb::str cause(error.value());
      const std::string_view text = TextOf(cause);
      Raise(PyExc_ValueError, field, ": ", std::string(text.substr(0, text.find('\n'))));
    }
    const DType dtype = FromDlpack(exported.dtype);
    if (dtype == DType::kNone) RefuseDType(field, tensor);
    return FromDlpack(field, exported, dtype);
  }
  const nb::object exposed = description_.attr(MOED_KEY("expose"))(tensor);
  const DType dtype = DTypeNamed(TextOf(nb::object(exposed[1])));
  if (dtype == DType::kNone) RefuseDType(field, tensor);
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(exposed[0], array, /*convert=*/false)) {
    // NumPy exports no array whose strides fall between elements, but it can copy one.
    return {.tensor = Tensor(dtype, {}), .contiguous = false};
  }
  View view = FromDlpack(field,
                         {.data = const_cast<void*>(array.data()),
                          .device = {array.device_type(), array.device_id()},
                          .ndim = static_cast<int32_t>(array.ndim()),
                          .shape = const_cast<int64_t*>(array.shape_ptr()),
                          .strides = const_cast<int64_t*>(array.stride_ptr())},
                         dtype);
  view.writable = nb::cast<bool>(exposed[2]);
  return view;
}

nb::object Framework::Contiguous(nb::handle tensor) const {
  return description_.attr("contiguous")(tensor);
}

nb::object Framework::Allocate(DType dtype, const Shape& shape, nb::handle neighbour, Device device,
                               bool zeroed) const {
  static const nb::handle keywords =
      nb::make_tuple(MOED_KEY("dtype"), MOED_KEY("device")).release();
  nb::object& dtype_object = dtypes_[static_cast<int>(dtype)];
  if (!dtype_object) dtype_object = description_.attr("dtype")(DTypeName(dtype));
  const nb::object sizes = ShapeTuple(shape);
  const bool on_cpu = device.kind == DeviceKind::kCpu;
  const nb::handle quick = on_cpu ? quick_empty_on_cpu_ : quick_empty_on_cuda_;
  if (!zeroed && !quick.is_none() && (on_cpu || IsCurrentCudaDevice(device.index))) {
    return quick(sizes, ShapeTuple(RowMajorStrides(shape)), dtype_object);
  }
  const nb::object make = zeroed ? description_.attr("zeros") : empty_;
  const nb::object place = nb::getattr(neighbour, MOED_KEY("device"));
  PyObject* const arguments[] = {sizes.ptr(), dtype_object.ptr(), place.ptr()};
  return Own(PyObject_Vectorcall(make.ptr(), arguments, 1, keywords.ptr()));
}

CUstream_st* Framework::CurrentStream(int device) const {
  void* stream = nullptr;
  if (exchange_->current_stream(nb::device::cuda::value, device, &stream) != 0) {
    throw nb::python_error();
  }
  return static_cast<CUstream_st*>(stream);
}

bool Framework::IsTraced(nb::handle tensor) const {
  for (const nb::handle records : recorders_) {
    if (PyObject_IsTrue(records().ptr()) != 0) return true;
  }
  return !recorders_.empty() && nb::getattr(tensor, MOED_KEY("is_meta")).is(Py_True);
}

bool Framework::IsNegated(nb::handle tensor) const {
  return !is_negated_.is_none() && is_negated_(tensor).is(Py_True);
}

bool Framework::NeedsGradient(nb::handle tensor) const {
  return !is_grad_enabled_.is_none() &&
         nb::getattr(tensor, MOED_KEY("requires_grad")).is(Py_True) &&
         is_grad_enabled_().is(Py_True);
}

}  // namespace moed::python
