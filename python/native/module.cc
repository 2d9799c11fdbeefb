// moed._native: every op behind one generic call, which takes its arguments as a dictionary.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "moed/kernels/kernels.h"
#include "moed/models/model_options.h"
#include "moed/python/native/call.h"
#include "moed/python/native/checkpoint.h"
#include "moed/python/native/options.h"

namespace moed::python {
namespace {

template <class Tensors>
std::vector<Field> ListFields() {
  const Tensors tensors;
  std::vector<Field> fields;
  Tensors::Visit(tensors, [&](const char* name, const Tensor& tensor, Role role) {
    Field field{
        .name = name,
        .key = PyUnicode_InternFromString(name),
        .offset = reinterpret_cast<uintptr_t>(&tensor) - reinterpret_cast<uintptr_t>(&tensors),
        .role = role};
    if constexpr (std::is_base_of_v<Plan::Outputs, Tensors>) {
      Plan::Outputs::Visit(tensors, [&](const char*, const Tensor& table, Role) {
        field.plan_table = field.plan_table || &table == &tensor;
      });
    }
    fields.push_back(field);
  });
  return fields;
}

template <class Tensors>
std::span<const Field> FieldList() {
  static const std::vector<Field> fields = ListFields<Tensors>();
  return fields;
}

template <class Op>
nb::object Invoke(nb::handle arguments, Mode mode) {
  Call call(arguments, mode);
  typename Op::Inputs inputs;
  if (!call.ReadInputs({FieldList<typename Op::Inputs>(), &inputs})) return nb::none();
  typename Op::Options options;
  ReadOptions(arguments, options);
  typename Op::Outputs outputs = Checked(Op::Describe(options, inputs));
  const Fields output_fields{FieldList<typename Op::Outputs>(), &outputs};
  call.SelectOutputs(output_fields);
  if (mode == Mode::kDescribe) return call.results();
  // Run<Op> would describe the op again, and `call` has already made all of its checks.
  internal::Launcher measure;
  Op::Enqueue(options, inputs, outputs, measure);
  call.AllocateOutputs(output_fields, measure.used());
  call.Run([&](const Context& context) {
    return internal::RunStages(context, measure.stages(), [&](internal::Launcher& launcher) {
      Op::Enqueue(options, inputs, outputs, launcher);
    });
  });
  return call.results();
}

struct BoundOp {
  std::string_view name;
  nb::object (*invoke)(nb::handle arguments, Mode mode);
  std::span<const Field> (*inputs)();
  std::span<const Field> (*outputs)();
  nb::dict (*options)();
};

#define MOED_BIND(Op, ...)                                                      \
  BoundOp{Op::kName, Invoke<Op>, FieldList<Op::Inputs>, FieldList<Op::Outputs>, \
          OptionTypes<Op::Options>},
constexpr std::array kOps = {MOED_FOR_EACH_OP(MOED_BIND)};

const BoundOp& OpNamed(std::string_view name) {
  const auto found = std::ranges::find(kOps, name, &BoundOp::name);
  if (found == kOps.end()) Raise(PyExc_ValueError, "op: ", std::string(name), " is unknown");
  return *found;
}

template <Mode kMode>
nb::object InvokeByName(std::string_view op, const nb::dict& arguments) {
  return OpNamed(op).invoke(arguments, kMode);
}

// Gives an instance of `result_type` whose attributes are the outputs, or None.
nb::object TryRun(std::string_view op, const nb::dict& arguments,
                  const nb::type_object& result_type) {
  nb::object outputs = InvokeByName<Mode::kTryRun>(op, arguments);
  if (outputs.is_none()) return outputs;
  nb::object result =
      Own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(result_type.ptr()), 0));
  if (PyObject_GenericSetDict(result.ptr(), outputs.ptr(), nullptr) != 0) throw nb::python_error();
  return result;
}

nb::tuple ModelTuple(absl::StatusOr<ModelOptions> result) {
  const ModelOptions model = Checked(std::move(result));
  return nb::make_tuple(model.model_type, AsDict(model.router), model.num_experts,
                        model.weigh_input, model.inputs);
}

nb::list Names(std::span<const Field> fields, Role role = {}, bool has_role = true) {
  nb::list names;
  for (const Field& field : fields) {
    if (Has(field.role, role) == has_role) names.append(field.key);
  }
  return names;
}

// For each op, the fields of moed._op_list.OpFields.
nb::dict ListOps() {
  nb::dict ops;
  for (const BoundOp& op : kOps) {
    const nb::dict fields;
    fields["inputs"] = Names(op.inputs());
    fields["indices"] = Names(op.inputs(), Role::kIndices);
    fields["resident"] = Names(op.inputs(), Role::kResident);
    fields["default_outputs"] = Names(op.outputs(), Role::kOnRequest, /*has_role=*/false);
    fields["added_to"] = Names(op.outputs(), Role::kAddedTo);
    fields["options"] = op.options();
    ops[nb::cast(op.name)] = fields;
  }
  return ops;
}

void DefineOps(nb::module_& module) {
  module.def("run", InvokeByName<Mode::kRun>);
  module.def("try_run", TryRun);
  module.def("describe", InvokeByName<Mode::kDescribe>);
  module.def("ops", ListOps);
  module.def("dtypes", [] {
    nb::list rows;
    for (const DTypeInfo& info : kOpDTypes) {
      rows.append(nb::make_tuple(info.python_name, info.name, SizeOf(info.dtype)));
    }
    return rows;
  });
}

void DefineModels(nb::module_& module) {
  module.def(
      "load_model_config",
      [](const nb::bytes& path, std::optional<int> layer) {
        return ModelTuple(LoadModelConfig({path.c_str(), path.size()}, layer));
      },
      nb::arg("path"), nb::arg("layer").none());
  module.def(
      "parse_model_config",
      [](std::string_view text, std::optional<int> layer) {
        return ModelTuple(ParseModelConfig(text, layer));
      },
      nb::arg("text"), nb::arg("layer").none());
  module.def("known_model_types", KnownModelTypes,
             "Every model_type that load_model_config knows.");
}

void DefineDevices(nb::module_& module) {
  module.def("built_with_cuda", BuiltWithCuda, "Whether this build has the CUDA kernels.");
  module.def("check_faults", [] { Check(WithoutGil(TakeCudaFault)); });
  module.def("get_num_threads", CpuThreads, "How many threads share an op on the CPU.");
  module.def(
      "set_num_threads",
      [](int threads) {
        if (threads < 0 || threads > kMaxCpuThreads) {
          Raise(PyExc_ValueError, "threads: is ", threads, "; expected 0 to ", kMaxCpuThreads);
        }
        SetCpuThreads(threads);
      },
      nb::arg("threads"),
      "Sets how many threads share an op on the CPU. 0 is the default: OMP_NUM_THREADS, or else "
      "one for each usable CPU.");
}

}  // namespace
}  // namespace moed::python

NB_MODULE(_native, module) {
  module.attr("__version__") = MOED_VERSION;
  moed::python::DefineOps(module);
  moed::python::DefineModels(module);
  moed::python::DefineCheckpoint(module);
  moed::python::DefineDevices(module);
}
