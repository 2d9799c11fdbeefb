#include "moed/python/native/call.h"

namespace moed::python {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);

// Rounded up, so that whatever follows in the block is aligned like the workspace.
int64_t BlockWords(int64_t bytes) {
  return RoundUp<int64_t>(bytes, kWorkspaceAlignment) / kWordBytes;
}

Tensor DescribedTensor(const char* name, nb::handle pair) {
  std::vector<int64_t> sizes;
  for (const nb::handle size : nb::object(pair[1])) sizes.push_back(nb::cast<int64_t>(size));
  const std::string dtype_name(TextOf(nb::object(pair[0])));
  const DType dtype = DTypeNamed(dtype_name);
  if (dtype == DType::kNone) {
    Raise(PyExc_ValueError, name, ": has dtype ", dtype_name, ", which no op takes");
  }
  return {dtype, Shape(sizes)};
}

// `argument` is "want" or "out".
size_t IndexOfOutput(const char* argument, nb::handle name, Fields outputs) {
  if (!nb::isinstance<nb::str>(name)) {
    Raise(PyExc_TypeError, argument, ": holds a ", TypeOf(name), "; expected names of outputs");
  }
  const std::string_view text = TextOf(name);
  for (size_t i = 0; i < outputs.list.size(); ++i) {
    if (outputs.list[i].name == text && outputs.list[i].In(outputs.values)) return i;
  }
  std::string available;
  for (const Field& field : outputs.list) {
    if (field.In(outputs.values))
      absl::StrAppend(&available, available.empty() ? "" : ", ", field.name);
  }
  Raise(PyExc_ValueError, argument, ": ", nb::repr(name).c_str(),
        " is not an output of this call, which has ", available);
}

}  // namespace

bool Call::ReadInputs(Fields inputs) {
  inputs_ = inputs;
  for (const Field& field : inputs.list) {
    const nb::handle given = Find(arguments_, field.key);
    if (!given) continue;
    if (mode_ == Mode::kDescribe) {
      field.In(inputs.values) = DescribedTensor(field.name, given);
      continue;
    }
    const Framework& framework = Framework::Of(field.name, given);
    if (mode_ == Mode::kTryRun && (framework.overrides_ops() || framework.NeedsGradient(given) ||
                                   (first_ == nullptr && framework.IsTraced(given)))) {
      return false;
    }
    View view = CheckedView(field.name, framework, given);
    if (!view.contiguous) {
      if (Has(field.role, Role::kResident)) {
        Raise(PyExc_ValueError, field.name,
              ": is not contiguous or is negated, and a call never copies weights");
      }
      view = CheckedView(field.name, framework, copies_.emplace_back(framework.Contiguous(given)));
    }
    Check(internal::CheckPointer(field.name, view.tensor));
    field.In(inputs.values) = view.tensor;
    if (first_ == nullptr) {
      first_ = &field;
      framework_ = &framework;
      device_ = view.device;
      first_tensor_ = given;
    }
  }
  return true;
}

View Call::CheckedView(const char* name, const Framework& framework, nb::handle tensor) const {
  View view = framework.ViewOf(name, tensor);
  view.contiguous = view.contiguous && !framework.IsNegated(tensor);
  if (first_ != nullptr && view.device != device_) {
    Raise(PyExc_ValueError, name, ": is on ", view.device.ToString(), ", but ", first_->name,
          " is on ", device_.ToString());
  }
  return view;
}

void Call::SelectOutputs(Fields outputs) {
  std::array<bool, internal::kMaxOutputs> wanted{};

  if (const nb::handle want = Find(arguments_, MOED_KEY("want"))) {
    const nb::object names =
        nb::isinstance<nb::str>(want)
            ? nb::make_tuple(want)
            : Own(PySequence_Fast(want.ptr(), "want: expected names of outputs"));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(names.ptr()); ++i) {
      wanted[IndexOfOutput("want", PySequence_Fast_GET_ITEM(names.ptr(), i), outputs)] = true;
      has_want_ = true;
    }
  }
  if (const nb::handle out = Find(arguments_, MOED_KEY("out"))) TakeGivenOutputs(out, outputs);
  for (size_t i = 0; i < outputs.list.size(); ++i) {
    const Field& field = outputs.list[i];
    Tensor& tensor = field.In(outputs.values);
    if (!given_[i] && !(has_want_ ? wanted[i] : !Has(field.role, Role::kOnRequest)))
      tensor = Tensor();
    if (tensor && mode_ == Mode::kDescribe) {
      results_[field.key] = nb::make_tuple(DTypeName(tensor.dtype), ShapeTuple(tensor.shape));
    }
  }
}

void Call::TakeGivenOutputs(nb::handle out, Fields outputs) {
  if (!nb::hasattr(out, MOED_KEY("keys"))) {
    Raise(PyExc_TypeError, "out: is a ", TypeOf(out), "; expected a dict from names to tensors");
  }
  if (PyDict_Update(results_.ptr(), out.ptr()) != 0) throw nb::python_error();
  internal::MemoryCheck memory;
  for (const auto [key, given] : results_) {
    const size_t index = IndexOfOutput("out", key, outputs);
    const Field& field = outputs.list[index];
    const Framework& framework = Framework::Of(field.name, given);
    View view = CheckedView(field.name, framework, given);
    if (!view.contiguous || !view.writable || framework.NeedsGradient(given)) {
      Raise(PyExc_ValueError, field.name, ": the tensor in `out` ",
            !view.contiguous ? "is not contiguous or is negated"
            : !view.writable ? "is read-only"
                             : "requires a gradient");
    }
    Tensor& tensor = field.In(outputs.values);
    // NumPy has no dtype for pairs of E2M1, so bytes stand for them.
    if (tensor.dtype == DType::kF4E2M1x2 && view.tensor.dtype == DType::kU8) {
      view.tensor.dtype = tensor.dtype;
    }
    Check(internal::CheckOutput(field.name, view.tensor, tensor));
    tensor = view.tensor;
    memory.Add(field.name, tensor, /*written=*/true);
    given_[index] = true;
  }
  for (const Field& field : inputs_.list) {
    const Tensor& input = field.In(inputs_.values);
    if (input) memory.Add(field.name, input, /*written=*/false);
  }
  Check(memory.status());
}

nb::object Call::Allocate(Tensor& tensor, bool zeroed) {
  nb::object made =
      framework_->Allocate(tensor.dtype, tensor.shape, first_tensor_, device_, zeroed);
  tensor.data = framework_->ViewOf("an output", made).tensor.data;
  return made;
}

void Call::AllocateOutputs(Fields outputs, size_t workspace_bytes) {
  std::array<bool, internal::kMaxOutputs> in_block{};
  const int64_t workspace_words = BlockWords(workspace_bytes);
  int64_t words = workspace_words;
  bool has_tables = false;
  for (size_t i = 0; i < outputs.list.size(); ++i) {
    const Field& field = outputs.list[i];
    Tensor& tensor = field.In(outputs.values);
    if (!tensor || given_[i]) continue;
    in_block[i] =
        mode_ == Mode::kTryRun && !has_want_ && field.plan_table && tensor.dtype == DType::kI32;
    if (in_block[i]) {
      words += BlockWords(tensor.bytes());
      has_tables = true;
    } else {
      results_[field.key] = Allocate(tensor, /*zeroed=*/Has(field.role, Role::kAddedTo));
    }
  }
  if (words == 0 && !has_tables) return;

  Tensor block(DType::kI32, {words});
  block_ = Allocate(block, /*zeroed=*/false);
  context_.workspace = block.data;
  context_.workspace_bytes = workspace_bytes;
  if (!has_tables) return;
  const nb::dict tables;
  int64_t start = workspace_words;
  for (size_t i = 0; i < outputs.list.size(); ++i) {
    if (!in_block[i]) continue;
    Tensor& tensor = outputs.list[i].In(outputs.values);
    tensor.data = block.as<int32_t>() + start;
    tables[outputs.list[i].key] = nb::make_tuple(block_, start, ShapeTuple(tensor.shape));
    start += BlockWords(tensor.bytes());
  }
  results_[MOED_KEY("_tables")] = tables;
}

void Call::Run(Launch launch) {
  const bool on_cpu = device_.kind == DeviceKind::kCpu;
  if (!on_cpu) context_.stream = framework_->CurrentStream(device_.index);
  Check(WithoutGil([&] {
    return on_cpu ? LaunchOnCpu(context_, launch) : LaunchOnCuda(device_.index, context_, launch);
  }));
}

}  // namespace moed::python
