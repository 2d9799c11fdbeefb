#include "moed/tests/fuzz/request_maker.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

#include "moed/kernels/kernels.h"

namespace moed::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using FloatLimits = std::numeric_limits<float>;

enum class Content : uint8_t { kFloats, kAnything, kIndices, kFlags, kPacked, kSizes, kOrder };

// What a tensor should be.
struct Form {
  std::vector<int> shape;
  Content content = Content::kFloats;
  int bound = 0;  // of indices
};

int BytesPerElement(v1::Dtype dtype) {
  return v1::Dtype_IsValid(dtype) ? std::max(1, SizeOf(static_cast<DType>(dtype))) : 1;
}

// The role that the op of this name gives its input.
Role RoleOf(std::string_view op, std::string_view input) {
  Role found = Role::kChecked;
  const auto search = [&]<class Op>(std::type_identity<Op>) {
    if (Op::kName != op) return;
    const typename Op::Inputs inputs;
    Op::Inputs::Visit(inputs, [&](std::string_view name, const Tensor&, Role role) {
      if (name == input) found = role;
    });
  };
#define MOED_SEARCH(Op, ...) search(std::type_identity<Op>());
  MOED_FOR_EACH_SERVED_OP(MOED_SEARCH)
#undef MOED_SEARCH
  return found;
}

const google::protobuf::OneofDescriptor& Ops() {
  return *v1::ExchangeRequest::descriptor()->FindOneofByName("op");
}

// Walks a request by reflection, so a new option or tensor is fuzzed without a change here.
class RequestMaker {
 public:
  RequestMaker(Choices& choices, const std::string& handle)
      : choose_(choices),
        handle_(handle),
        op_field_(Ops().field(choices.Below(Ops().field_count()))),
        random_(1 + choices.Byte()),
        tokens_(choices.Among({3, 0, 1, 2, 5, 8, 17, 33})),
        experts_(choices.Among({8, 1, 2, 3, 4, 12, 16, 17, 33, 64, 160, 257})),
        top_k_(std::min(experts_, choices.Among({2, 1, 3, 4, 8, 9, 17}))),
        width_(choices.Among({32, 0, 1, 2, 7, 31, 64, 66, 128, 130, 256})),
        rows_(choices.Among({16, 0, 1, 7, 64, 128})) {}

  v1::ExchangeRequest Make() {
    v1::ExchangeRequest request;
    op_ = op_field_->name();
    outputs_ = v1::ExchangeResponse::descriptor()->FindFieldByName(op_)->message_type();
    choices_ = choose_.Among<std::string_view>({"ids", "ids", "packed", "mask", "slot_rows"});
    Fill(*request.GetReflection()->MutableMessage(&request, op_field_));
    return request;
  }

 private:
  void Fill(Message& message) {
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const FieldDescriptor& field = *message.GetDescriptor()->field(i);
      if (field.name() == "timed") continue;  // times differ between runs
      if (Wanted(field.name()) == choose_.Mischief()) continue;
      const int count = field.is_repeated() ? 1 + choose_.Below(3) : 1;
      for (int j = 0; j < count; ++j) Set(message, field);
    }
  }

  bool Wanted(std::string_view name) {
    const auto among = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::find(names, name) != names.end();
    };
    if (among({"router", "top_k", "logits", "x", "y", "sizes", "order", "num_experts", "slice"})) {
      return true;
    }
    const bool takes_choices = op_ == "plan" || op_ == "permute";
    if (takes_choices && among({"ids", "packed", "mask", "slot_rows"})) return name == choices_;
    if (among({"row_tokens", "num_rows"})) return choices_ == "slot_rows" && !choose_.OneIn(4);
    if (name == "layer") return true;
    if (name == "fingerprint") return choose_.OneIn(32);
    if (op_ == "forward" && among({"ids", "weights"})) return choices_ != "ids";
    if (name == "slot_rows" || (takes_choices && name == "layout")) return true;
    return choose_.OneIn(among({"layout", "quantization", "weights", "want", "data"}) ? 2 : 8);
  }

  void Set(Message& message, const FieldDescriptor& field) {
    const auto& reflection = *message.GetReflection();
    if (field.is_map()) {
      Message& entry = *reflection.AddMessage(&message, &field);
      entry.GetReflection()->SetString(&entry, field.message_type()->map_key(), OutputName());
      Set(entry, *field.message_type()->map_value());
    } else if (field.is_repeated()) {
      reflection.AddString(&message, &field, OutputName());
    } else if (field.message_type() == v1::Tensor::descriptor()) {
      MakeTensor(FormOf(field.name()),
                 static_cast<v1::Tensor&>(*reflection.MutableMessage(&message, &field)));
    } else if (field.message_type() == v1::BufferSlice::descriptor()) {
      MakeSlice(static_cast<v1::BufferSlice&>(*reflection.MutableMessage(&message, &field)));
    } else if (field.message_type() != nullptr) {
      Fill(*reflection.MutableMessage(&message, &field));
    } else {
      SetScalar(message, field);
    }
  }

  void SetScalar(Message& message, const FieldDescriptor& field) {
    const auto& reflection = *message.GetReflection();
    switch (field.cpp_type()) {
      case FieldDescriptor::CPPTYPE_BOOL:
        return reflection.SetBool(&message, &field, true);
      case FieldDescriptor::CPPTYPE_INT32:
        return reflection.SetInt32(&message, &field, IntOption(field.name()));
      case FieldDescriptor::CPPTYPE_FLOAT:
        return reflection.SetFloat(
            &message, &field,
            choose_.OneIn(8) ? OddFloat() : choose_.Among({1.f, .01f, 2.f, 30.f}));
      case FieldDescriptor::CPPTYPE_ENUM:
        return reflection.SetEnumValue(
            &message, &field,
            choose_.Mischief() ? OddInt() : choose_.Below(field.enum_type()->value_count()));
      default:
        return reflection.SetString(&message, &field, std::string(choose_.Byte(), 'a'));
    }
  }

  int IntOption(std::string_view name) {
    if (name == "top_k" && !choose_.Mischief()) return top_k_;
    if (name == "layer" && !choose_.OneIn(16)) return choose_.Below(2);
    if (name == "num_experts" && !choose_.Mischief()) return experts_;
    if (choose_.OneIn(16)) return OddInt();
    if (name == "hadamard") return choose_.Among({32, 16, 32, 64});
    return choose_.Among({1, 2, 4, 0, 3, 8, 16, 32, 128, experts_, rows_, tokens_ * top_k_});
  }

  int OddInt() {
    return choose_.Among({-1, 0, 64, 65, 4096, 4097, 1 << 16, 1 << 24, 1 << 30, INT32_MAX - 1,
                          INT32_MAX, INT32_MIN});
  }

  float OddFloat() {
    return choose_.Among({0.f, -0.f, -1.f, FloatLimits::quiet_NaN(), FloatLimits::infinity(),
                          -FloatLimits::infinity(), FloatLimits::max(), FloatLimits::denorm_min()});
  }

  std::string OutputName() {
    return std::string(outputs_->field(choose_.Below(outputs_->field_count()))->name());
  }

  void MakeSlice(v1::BufferSlice& slice) {
    const auto odd = [&] {
      return choose_.Among<uint64_t>({0, 1, kBufferBytes - 4, kBufferBytes, kBufferBytes + 1,
                                      uint64_t{1} << 63, UINT64_MAX - 7, UINT64_MAX});
    };
    slice.set_handle(choose_.Mischief() ? "unknown" : handle_);
    slice.set_offset(choose_.OneIn(8) ? odd() : choose_.Byte() * uint64_t{248});
    if (choose_.OneIn(4)) slice.set_size(choose_.OneIn(4) ? odd() : choose_.Byte() * uint64_t{16});
  }

  // The role gives most tensors a plausible form. The rest have a shape that only their op knows.
  Form FormOf(std::string_view name) {
    using enum Content;
    if (name == "x" && op_ == "forward" && !choose_.OneIn(16)) return {{tokens_, kModelWidth}};
    const int slots = choices_ == "mask" && op_ != "forward" ? experts_ : top_k_;
    if (name == "x") return {{tokens_, width_}, choose_.OneIn(4) ? kAnything : kFloats};
    if (name == "y") return {{rows_, width_}};
    if (name == "logits") return {{tokens_, experts_}};
    if (name == "bias" || name == "expert_scales") return {{experts_}};
    if (name == "scales") return {{choose_.Among({1, experts_})}};
    if (name == "x_scales") return {{tokens_, 1 + choose_.Below(5)}};
    if (name == "packed") return {{tokens_, top_k_}, kPacked, experts_};
    if (name == "ids" && op_ == "quantize" && choose_.OneIn(2))
      return {{tokens_}, kIndices, experts_};
    if (name == "slot_rows") return {{tokens_, slots}, kIndices, rows_};
    if (name == "row_tokens") return {{rows_}, kIndices, tokens_};
    if (name == "num_rows" || name == "active_tokens") return {{1}, kIndices, rows_ + 1};
    if (name == "replicas") return {{experts_, 1 + choose_.Below(3)}, kIndices, experts_};
    if (name == "expert_map") return {{experts_}, kIndices, 1 + choose_.Below(4)};
    if (name == "padding_mask") return {{tokens_}, kFlags};
    if (name == "total_counts") return {{1, experts_}, kIndices, 100};
    if (name == "sizes") return {{top_k_}, kSizes, tokens_};
    if (name == "order") return {{top_k_}, kOrder};
    const Role role = RoleOf(op_, name);
    if (Has(role, Role::kRows)) return {{tokens_, width_}};
    if (Has(role, Role::kMask)) return {{tokens_, experts_}, kFlags};
    if (Has(role, Role::kIndices)) return {{tokens_, top_k_}, kIndices, experts_};
    if (Has(role, Role::kWeights) && op_ != "sort_chunks") return {{tokens_, slots}};
    return {{tokens_}};
  }

  v1::Dtype DtypeOf(Content content) {
    if (content == Content::kAnything || choose_.Mischief()) {
      return static_cast<v1::Dtype>(choose_.Below(v1::Dtype_ARRAYSIZE + 1));
    }
    if (content == Content::kFloats) {
      return choose_.Among({v1::DTYPE_F32, v1::DTYPE_BF16, v1::DTYPE_F16});
    }
    if (content == Content::kFlags) return v1::DTYPE_BOOL;
    if (content == Content::kPacked) return v1::DTYPE_I32;
    return choose_.Among({v1::DTYPE_I32, v1::DTYPE_I64});
  }

  // Each element's bits, of which a dtype takes the lowest.
  std::vector<int64_t> Elements(const Form& form, v1::Dtype dtype) {
    std::vector<int64_t> elements(
        std::accumulate(form.shape.begin(), form.shape.end(), 1, std::multiplies()));
    const auto below = [&](int bound) { return static_cast<int64_t>(random_() % bound); };
    if (form.content == Content::kOrder) {
      std::iota(elements.begin(), elements.end(), 0);
      std::ranges::shuffle(elements, random_);
    } else if (form.content == Content::kSizes) {
      for (int i = 0; i < form.bound && !elements.empty(); ++i) ++elements[below(elements.size())];
    } else if (form.content == Content::kFlags) {
      for (int64_t& flag : elements) flag = below(4) == 0;
    } else if (form.bound > 0 || form.content == Content::kIndices) {
      const int shift = form.content == Content::kPacked ? 16 : 0;
      for (int64_t& index : elements) index = (below(form.bound + 1) - 1) << shift;
    } else if (dtype == v1::DTYPE_F32 && !choose_.OneIn(4)) {
      for (int64_t& bits : elements) bits = std::bit_cast<int32_t>((below(33) - 16) / 4.f);
    } else {
      for (int64_t& bits : elements) bits = static_cast<int64_t>(random_() * 3);
    }
    while (!elements.empty() && choose_.OneIn(8)) {
      const int64_t odd =
          form.content == Content::kFloats ? std::bit_cast<int32_t>(OddFloat()) : int64_t{OddInt()};
      elements[choose_.Byte() % elements.size()] = choose_.OneIn(4) ? odd << 32 : odd;
    }
    return elements;
  }

  void MakeTensor(Form form, v1::Tensor& tensor) {
    if (choose_.Mischief()) form.shape.resize(choose_.Below(6), 1);
    for (int& size : form.shape) {
      if (choose_.Mischief()) size = choose_.Below(8);
    }
    tensor.set_dtype(DtypeOf(form.content));
    const int place = choose_.Below(32);
    const bool readable = place == 30 || place == 31;
    if (place == 29) {
      MakeSlice(*tensor.mutable_buffer());
    } else {
      for (const int64_t bits : Elements(form, tensor.dtype())) {
        if (!readable) {
          tensor.mutable_data()->append(reinterpret_cast<const char*>(&bits),
                                        BytesPerElement(tensor.dtype()));
        } else if (form.content == Content::kFloats) {
          tensor.add_floats(std::bit_cast<float>(static_cast<int32_t>(bits)));
        } else {
          tensor.add_ints(static_cast<int32_t>(bits));
        }
      }
    }
    // Beside a size of 0, a huge one needs no bytes.
    const bool empty = std::ranges::count(form.shape, 0) > 0;
    for (const int size : form.shape) {
      tensor.add_shape((empty ? choose_.OneIn(8) : choose_.Mischief()) ? OddInt() : size);
    }
  }

  Choices& choose_;
  const std::string& handle_;
  const FieldDescriptor* const op_field_;
  std::minstd_rand random_;  // for the bulk of the elements, which would drown the decisions
  const int tokens_;
  const int experts_;
  const int top_k_;
  const int width_;
  const int rows_;
  std::string op_;
  std::string_view
      choices_;  // the input that gives Plan or Permute its choices; Forward gates for "ids"
  const google::protobuf::Descriptor* outputs_ = nullptr;
};

}  // namespace

v1::ExchangeRequest MakeRequest(Choices& choices, const std::string& handle) {
  return RequestMaker(choices, handle).Make();
}

}  // namespace moed::fuzz
