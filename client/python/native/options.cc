#include "moed/client/python/native/options.h"

#include <structmember.h>

#include <array>
#include <charconv>
#include <optional>

#include "moed/client/python/native/tensors.h"

namespace moed::python {
namespace {

[[noreturn]] void Refuse(PyObject* type, const char* field, nb::handle value,
                         const std::string& expected) {
  constexpr size_t kMostShown = 64;
  PyErr_Clear();
  const std::string shown(TextOf(nb::repr(value)).substr(0, kMostShown));
  Raise(type, field, ": is ", shown, "; expected ", expected);
}

void Read(const char* field, nb::handle value, int& option) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (PyBool_Check(value.ptr()) || (number == -1 && PyErr_Occurred() != nullptr)) {
    Refuse(PyExc_TypeError, field, value, "an integer");
  }
  option = static_cast<int>(number);
  if (overflow != 0 || option != number) Refuse(PyExc_ValueError, field, value, "32 bits at most");
}

void Read(const char* field, nb::handle value, float& option) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr)
    Refuse(PyExc_TypeError, field, value, "a number");
  option = static_cast<float>(number);
}

void Read(const char* field, nb::handle value, bool& option) {
  const auto equals = [&](PyObject* flag) {
    return PyObject_RichCompareBool(value.ptr(), flag, Py_EQ) == 1;
  };
  option = value.is(Py_True) || !equals(Py_False);
  if (option && !equals(Py_True)) Refuse(PyExc_TypeError, field, value, "True or False");
}

void Read(const char* field, nb::handle value, DType& option) {
  option = DTypeNamed(TextOf(value));
  if (option == DType::kNone) Refuse(PyExc_ValueError, field, value, "a dtype that an op takes");
}

// An enum's names, in the order of its values.
constexpr auto NamesOf(Score /*kind*/) {
  return std::array{"softmax", "sigmoid", "sqrt_softplus", "sparse_mixer"};
}
constexpr auto NamesOf(Drop /*kind*/) { return std::array{"last", "lightest"}; }
constexpr auto NamesOf(Format /*kind*/) { return std::array{"fp8_e4m3", "fp8_e5m2", "int8"}; }
constexpr auto NamesOf(Scaling /*kind*/) {
  return std::array{"per_group", "per_row", "static", "per_expert"};
}
constexpr auto NamesOf(ScaleLayout /*kind*/) {
  return std::array{"row_major", "transposed", "transposed_ue8m0"};
}
constexpr auto NamesOf(Activation /*kind*/) { return std::array{"none", "silu_mul"}; }
constexpr auto NamesOf(UnusedRows /*kind*/) { return std::array{"zero", "unwritten"}; }
constexpr auto NamesOf(ExpertActivation /*kind*/) {
  return std::array{"silu", "swiglu_oai", "capped_silu", "gelu", "gelu_tanh", "relu_squared"};
}

template <class T>
concept NamedEnum = requires(T value) {
  NamesOf(value);
};

template <NamedEnum Enum>
void Read(const char* field, nb::handle value, Enum& option) {
  static constexpr auto kNames = NamesOf(Enum{});
  const bool is_text = nb::isinstance<nb::str>(value);
  const auto found = is_text ? std::ranges::find(kNames, TextOf(value)) : kNames.end();
  option = static_cast<Enum>(found - kNames.begin());
  if (found != kNames.end()) return;
  std::string expected = "one of";
  for (const char* name : kNames) expected.append(" '").append(name).append("'");
  Refuse(is_text ? PyExc_ValueError : PyExc_TypeError, field, value, expected);
}

void Read(const char* field, nb::handle value, QuantizationOptions& quantization);
void Read(const char* field, nb::handle value, LayoutOptions& layout);

template <class T>
void Read(const char* field, nb::handle value, std::optional<T>& option) {
  if (!value.is_none()) Read(field, value, option.emplace());
}

// One field of an options object. Where that is a slot, as in the package's dataclasses, its place
// is remembered, since looking up a Router's sixteen names took a tenth of a call.
class OptionField {
 public:
  OptionField(const char* name, const char* path)
      : name_(name), path_(path), key_(PyUnicode_InternFromString(name)) {}

  const char* name() const { return name_; }
  const char* path() const { return path_; }  // such as "router.top_k"
  nb::handle key() const { return key_; }

  // Null if `owner` has no such field.
  PyObject* In(nb::handle owner) {
    if (owner.type().is(type_))
      return PyMember_GetOne(reinterpret_cast<const char*>(owner.ptr()), slot_);
    if (!type_) {
      const nb::object member = nb::getattr(owner.type(), name_, nb::none());
      if (Py_IS_TYPE(member.ptr(), &PyMemberDescr_Type)) {
        type_ = owner.type().inc_ref();
        slot_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member;
      }
    }
    return PyObject_GetAttr(owner.ptr(), key_.ptr());
  }

 private:
  const char* name_;
  const char* path_;
  nb::handle key_;
  nb::handle type_;
  PyMemberDef* slot_ = nullptr;
};

#define MOED_VISIT_FIELD(group, name)                  \
  do {                                                 \
    static OptionField field(#name, #group "." #name); \
    visit(field, (group).name);                        \
  } while (false)

void VisitFields(RouterOptions& router, const auto& visit) {
  MOED_VISIT_FIELD(router, top_k);
  MOED_VISIT_FIELD(router, score);
  MOED_VISIT_FIELD(router, groups);
  MOED_VISIT_FIELD(router, top_groups);
  MOED_VISIT_FIELD(router, group_terms);
  MOED_VISIT_FIELD(router, renormalize);
  MOED_VISIT_FIELD(router, scale);
  MOED_VISIT_FIELD(router, norm_order);
  MOED_VISIT_FIELD(router, norm_epsilon);
  MOED_VISIT_FIELD(router, soft_cap);
  MOED_VISIT_FIELD(router, jitter);
  MOED_VISIT_FIELD(router, shared_experts);
  MOED_VISIT_FIELD(router, shared_weight);
  MOED_VISIT_FIELD(router, shared_logits);
  MOED_VISIT_FIELD(router, zero_experts);
  MOED_VISIT_FIELD(router, replica_rotation);
}

void VisitFields(LayoutOptions& layout, const auto& visit) {
  MOED_VISIT_FIELD(layout, num_experts);
  MOED_VISIT_FIELD(layout, first_expert);
  MOED_VISIT_FIELD(layout, local_experts);
  MOED_VISIT_FIELD(layout, expert_stride);
  MOED_VISIT_FIELD(layout, align);
  MOED_VISIT_FIELD(layout, rows);
  MOED_VISIT_FIELD(layout, truncate);
  MOED_VISIT_FIELD(layout, expert_capacity);
  MOED_VISIT_FIELD(layout, drop);
  MOED_VISIT_FIELD(layout, pad_to_capacity);
  MOED_VISIT_FIELD(layout, merge_duplicates);
  MOED_VISIT_FIELD(layout, ranks);
  MOED_VISIT_FIELD(layout, max_choices);
}

void VisitFields(QuantizationOptions& quantization, const auto& visit) {
  MOED_VISIT_FIELD(quantization, format);
  MOED_VISIT_FIELD(quantization, hadamard);
  MOED_VISIT_FIELD(quantization, hadamard_in_f32);
  MOED_VISIT_FIELD(quantization, scaling);
  MOED_VISIT_FIELD(quantization, group_size);
  MOED_VISIT_FIELD(quantization, min_magnitude);
  MOED_VISIT_FIELD(quantization, power_of_two);
  MOED_VISIT_FIELD(quantization, scale_layout);
  MOED_VISIT_FIELD(quantization, activation);
  MOED_VISIT_FIELD(quantization, rows_per_expert);
}

void VisitFields(ExpertOptions& experts, const auto& visit) {
  MOED_VISIT_FIELD(experts, activation);
  MOED_VISIT_FIELD(experts, limit);
  MOED_VISIT_FIELD(experts, alpha);
  MOED_VISIT_FIELD(experts, interleaved);
  MOED_VISIT_FIELD(experts, transposed);
  MOED_VISIT_FIELD(experts, weigh_input);
  MOED_VISIT_FIELD(experts, first_expert);
}

void ReadGroup(const char* group, nb::handle value, const char* expected, auto& options) {
  // A str has a `format` too, so an error about a quantization would be about that method.
  if (nb::isinstance<nb::str>(value)) Refuse(PyExc_TypeError, group, value, expected);
  VisitFields(options, [&](OptionField& field, auto& option) {
    const nb::object given = nb::steal(field.In(value));
    if (!given) Refuse(PyExc_TypeError, group, value, expected);
    Read(field.path(), given, option);
  });
}

void Read(const char* field, nb::handle value, RouterOptions& router) {
  ReadGroup(field, value, "a moed.Router", router);
}
void Read(const char* field, nb::handle value, LayoutOptions& layout) {
  ReadGroup(field, value, "a moed.Layout", layout);
}
void Read(const char* field, nb::handle value, QuantizationOptions& quantization) {
  ReadGroup(field, value, "a moed.Quantization", quantization);
}
void Read(const char* field, nb::handle value, ExpertOptions& experts) {
  ReadGroup(field, value, "a layer's ExpertOptions", experts);
}

// The double that prints as `value` does, so that a config's 2.827 is 2.827 in Python too.
double Widen(float value) {
  std::array<char, 32> text = {};
  const char* end = std::to_chars(text.begin(), text.end(), value).ptr;
  double wide = 0;
  std::from_chars(text.data(), end, wide);
  return wide;
}

nb::dict GroupAsDict(auto& options) {
  const nb::dict fields;
  VisitFields(options, [&]<class T>(const OptionField& field, T option) {
    if constexpr (NamedEnum<T>) {
      fields[field.key()] = NamesOf(option)[static_cast<size_t>(option)];
    } else if constexpr (std::is_same_v<T, float>) {
      fields[field.key()] = Widen(option);
    } else {
      fields[field.key()] = option;
    }
  });
  return fields;
}

#define MOED_READ_ARGUMENT(name) \
  if (const nb::handle value = Find(arguments, MOED_KEY(#name))) Read(#name, value, options.name)

void ReadLayerOptions(nb::handle arguments, LayerOptions& options) {
  MOED_READ_ARGUMENT(router);
  MOED_READ_ARGUMENT(experts);
  MOED_READ_ARGUMENT(shared);
}

void ReadRowOptions(nb::handle arguments, RowOptions& options) {
  MOED_READ_ARGUMENT(weigh_input);
  MOED_READ_ARGUMENT(quantization);
  MOED_READ_ARGUMENT(transpose_scales);
  MOED_READ_ARGUMENT(unused_rows);
}

}  // namespace

void ReadOptions(nb::handle arguments, Route::Options& options) {
  MOED_READ_ARGUMENT(router);
  MOED_READ_ARGUMENT(layout);
  MOED_READ_ARGUMENT(ids_dtype);
}

void ReadOptions(nb::handle arguments, Plan::Options& options) { MOED_READ_ARGUMENT(layout); }

void ReadOptions(nb::handle arguments, Permute::Options& options) {
  MOED_READ_ARGUMENT(layout);
  ReadRowOptions(arguments, options);
}

void ReadOptions(nb::handle arguments, Unpermute::Options& options) { MOED_READ_ARGUMENT(x_dtype); }

void ReadOptions(nb::handle arguments, Quantize::Options& options) {
  MOED_READ_ARGUMENT(quantization);
}

void ReadOptions(nb::handle arguments, Dispatch::Options& options) {
  ReadOptions(arguments, static_cast<Route::Options&>(options));
  ReadRowOptions(arguments, options);
}

void ReadOptions(nb::handle arguments, Experts::Options& options) {
  // Each is a keyword of its own here.
  VisitFields(options.experts, [&](const OptionField& field, auto& option) {
    if (const nb::handle value = Find(arguments, field.key())) Read(field.name(), value, option);
  });
  MOED_READ_ARGUMENT(x_dtype);
}

void ReadOptions(nb::handle arguments, Forward::Options& options) {
  ReadLayerOptions(arguments, options.layer);
  MOED_READ_ARGUMENT(routed_only);
  MOED_READ_ARGUMENT(x_dtype);
}

void ReadOptions(nb::handle arguments, RouteGradient::Options& options) {
  MOED_READ_ARGUMENT(router);
}

void ReadOptions(nb::handle arguments, PermuteGradient::Options& options) {
  MOED_READ_ARGUMENT(weigh_input);
}

nb::dict AsDict(RouterOptions router) { return GroupAsDict(router); }
nb::dict AsDict(ExpertOptions experts) { return GroupAsDict(experts); }

}  // namespace moed::python
