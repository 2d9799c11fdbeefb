#include "moed/python/native/checkpoint.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "moed/kernels/experts/expert_nodes.h"
#include "moed/models/checkpoint.h"
#include "moed/python/native/devices.h"
#include "moed/python/native/options.h"
#include "moed/python/native/tensors.h"

namespace moed::python {
namespace {

using HostBytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

absl::StatusOr<Checkpoint> Open(const std::string& model,
                                const std::optional<std::string>& quantize) {
  const std::optional<LoadFormat> format =
      quantize ? LoadFormatNamed(*quantize) : LoadFormat::kAsStored;
  if (format) return Checkpoint::Open(model, *format);
  return absl::InvalidArgumentError(
      absl::StrCat("quantize: is \"", quantize->substr(0, 64), "\"; expected fp8 or int4"));
}

// The keys are the fields of moed.Layer. A tensor is its dtype, shape, offset and size in bytes.
nb::dict DescribeLayer(const Checkpoint& checkpoint, int index) {
  const CheckpointLayer layer = Checked(WithoutGil([&] { return checkpoint.Layer(index); }));
  const nb::dict tensors;
  LayerWeights::Visit(layer.offsets, [&](const char* name, const Tensor& tensor, Role) {
    if (!tensor) return;
    tensors[name] = nb::make_tuple(DTypeName(tensor.dtype), ShapeTuple(tensor.shape),
                                   reinterpret_cast<uintptr_t>(tensor.data), tensor.bytes());
  });
  const nb::dict described;
  described["index"] = layer.index;
  described["hidden_size"] = layer.hidden_size;
  described["num_experts"] = layer.num_experts;
  described["weight_format"] = layer.format;
  described["weight_bytes"] = layer.bytes;
  described["needs_choices"] = layer.needs_choices;
  described["router"] = AsDict(layer.options.router);
  described["experts"] = AsDict(layer.options.experts);
  described["shared"] = AsDict(layer.options.shared);
  described["tensors"] = tensors;
  return described;
}

absl::Status ReadLayer(const Checkpoint& checkpoint, int index, const HostBytes& block) {
  const absl::StatusOr<CheckpointLayer> layer = checkpoint.Layer(index);
  if (!layer.ok()) return layer.status();
  if (block.size() != layer->bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("block: has ", block.size(), " bytes; expected ", layer->bytes));
  }
  internal::SpreadOverNodes(layer->WeightsAt(block.data()).experts);
  LayerSink sink;
  sink.write = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    std::memcpy(block.data() + offset, bytes.data(), bytes.size());
    return absl::OkStatus();
  };
  return checkpoint.Read({&*layer, 1}, sink, CpuThreads());
}

}  // namespace

void DefineCheckpoint(nb::module_& module) {
  module.attr("LAYER_ALIGNMENT") = CheckpointLayer::kAlignment;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, const nb::bytes& path, const std::optional<std::string>& quantize) {
            const std::string model(path.c_str(), path.size());
            new (self) Checkpoint(Checked(WithoutGil([&] { return Open(model, quantize); })));
          },
          nb::arg("path"), nb::arg("quantize").none() = nb::none())
      .def_prop_ro("moe_layers", &Checkpoint::moe_layers)
      .def("fingerprint",
           [](const Checkpoint& self) {
             return Checked(WithoutGil([&] { return self.Fingerprint(); }));
           })
      .def("describe_layer", DescribeLayer)
      .def(
          "read_layer",
          [](const Checkpoint& self, int index, const HostBytes& block) {
            Check(WithoutGil([&] { return ReadLayer(self, index, block); }));
          },
          nb::arg("index"), nb::arg("block").noconvert());
}

}  // namespace moed::python
