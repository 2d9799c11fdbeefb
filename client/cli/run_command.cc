// Every op takes this one path: the messages' descriptors say which tensors and options exist.

#include "moed/client/cli/run_command.h"

#include <iostream>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/util/json_util.h"
#include "moed/client/cli/bench/bench.h"
#include "moed/client/cli/safetensors.h"
#include "moed/client/cpp/options.h"

namespace moed::cli {
namespace {

namespace pb = google::protobuf;

absl::Status Within(const std::string& source, const absl::Status& status) {
  return {status.code(), absl::StrCat(source, ": ", status.message())};
}

std::unique_ptr<pb::Message> NewMessage(const pb::Descriptor* type) {
  return std::unique_ptr<pb::Message>(
      pb::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

const pb::FieldDescriptor* TensorField(const pb::Message& message, const std::string& name) {
  const pb::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  return field != nullptr && field->message_type() == v1::Tensor::descriptor() ? field : nullptr;
}

std::map<std::string, const v1::Tensor*> TensorsOf(const pb::Message& message) {
  std::vector<const pb::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  std::map<std::string, const v1::Tensor*> tensors;
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    const pb::Message& tensor = message.GetReflection()->GetMessage(message, field);
    tensors[field->name()] = static_cast<const v1::Tensor*>(&tensor);
  }
  return tensors;
}

// Sets the tensors that the request does not have yet.
absl::Status AddFile(const std::string& path, const Command& command, pb::Message& request) {
  const absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(path);
  if (!file.ok()) return file.status();
  const pb::Reflection& reflection = *request.GetReflection();
  std::vector<std::string> skipped;
  for (const auto& [name, stored] : file->tensors()) {
    const pb::FieldDescriptor* field = TensorField(request, name);
    if (field == nullptr) {
      skipped.push_back(name);
    } else if (!reflection.HasField(request, field)) {
      absl::StatusOr<v1::Tensor> tensor = ToTensor(stored, file->DataOf(stored));
      if (!tensor.ok()) return Within(absl::StrCat(path, ": ", name), tensor.status());
      *static_cast<v1::Tensor*>(reflection.MutableMessage(&request, field)) = *std::move(tensor);
    }
  }
  if (!skipped.empty()) {
    std::cerr << "moectl: " << path << ": skipped, as " << command.name
              << " has no such input: " << absl::StrJoin(skipped, ", ") << "\n";
  }
  return absl::OkStatus();
}

// Without its bias a model still routes, only differently, so the server cannot object.
void WarnOfMissingInputs(const ModelOptions& model, const pb::Message& request) {
  const auto given = TensorsOf(request);
  for (const std::string& name : model.inputs) {
    if (name == "bias" && given.contains("forced_ids")) continue;
    if (TensorField(request, name) != nullptr && !given.contains(name)) {
      std::cerr << "moectl: warning: " << model.model_type << " routes with the tensor " << name
                << ", which no --in file has\n";
    }
  }
}

// Dispatch's output holds `weights` even where it has already multiplied the rows by them.
void SkipAppliedWeights(const ModelOptions& model, pb::Message& request) {
  auto* unpermute = pb::DynamicCastToGenerated<v1::UnpermuteRequest>(&request);
  if (unpermute == nullptr || !unpermute->has_weights() || !model.weigh_input) return;
  unpermute->clear_weights();
  std::cerr << "moectl: skipped weights, as " << model.model_type
            << " applies them before the experts\n";
}

// Only a warning, since a chain may rightly give the same options to the op that planned.
void WarnOfUnusedLayout(const pb::Message& request) {
  const auto* permute = pb::DynamicCastToGenerated<v1::PermuteRequest>(&request);
  if (permute == nullptr || !permute->has_slot_rows()) return;
  std::vector<const pb::FieldDescriptor*> fields;
  v1::Layout::GetReflection()->ListFields(permute->layout(), &fields);
  std::vector<std::string> unused;
  for (const pb::FieldDescriptor* field : fields) {
    if (field->name() != "num_experts" && field->name() != "rows") {
      unused.push_back("layout." + field->name());
    }
  }
  if (unused.empty()) return;
  std::cerr << "moectl: warning: permute follows the plan in slot_rows and does not use "
            << absl::StrJoin(unused, ", ")
            << R"(; give the layout to the op that plans, or add --options='{"slot_rows": null, )"
            << R"("row_tokens": null, "num_rows": null}' to plan again)"
            << "\n";
}

absl::Status AddModel(const CommandLine& line, pb::Message& request) {
  if (line.model.empty()) return absl::OkStatus();
  const absl::StatusOr<ModelOptions> model = LoadModelConfig(line.model, line.layer);
  if (!model.ok()) return model.status();
  WarnOfMissingInputs(*model, request);
  SkipAppliedWeights(*model, request);
  return ApplyModel(*model, request);
}

absl::Status FillRequest(const CommandLine& line, pb::Message& request) {
  for (auto path = line.in.rbegin(); path != line.in.rend(); ++path) {
    if (absl::Status status = AddFile(*path, *line.command, request); !status.ok()) return status;
  }
  if (absl::Status status = AddModel(line, request); !status.ok()) return status;
  auto* forward = pb::DynamicCastToGenerated<v1::ForwardRequest>(&request);
  if (forward != nullptr && line.layer.has_value()) forward->set_layer(*line.layer);
  for (const std::string& options : line.options) {
    const absl::Status status = ApplyOptions(options, request);
    if (!status.ok()) return Within("--options", status);
  }
  WarnOfUnusedLayout(request);
  // Readable inputs can bring readable outputs, which a safetensors file cannot hold.
  for (const auto& [name, tensor] : TensorsOf(request)) {
    if (!tensor->floats().empty() || !tensor->ints().empty()) {
      return absl::InvalidArgumentError("--options: " + name + ": is a tensor; give it with --in");
    }
  }
  return absl::OkStatus();
}

absl::Status Print(const pb::Message& message) {
  pb::util::JsonPrintOptions format;
  format.add_whitespace = true;
  format.always_print_primitive_fields = true;
  format.preserve_proto_field_names = true;
  std::string json;
  const bool printed =
      pb::util::MessageToJsonString(message, &json, format).ok() && std::cout << json << std::flush;
  return printed ? absl::OkStatus() : absl::DataLossError("cannot write to standard output");
}

absl::Status Save(const pb::Message& response, const std::string& path) {
  const pb::Reflection& reflection = *response.GetReflection();
  const pb::FieldDescriptor* timing = response.GetDescriptor()->FindFieldByName("timing");
  if (reflection.HasField(response, timing)) {
    if (absl::Status status = Print(reflection.GetMessage(response, timing)); !status.ok()) {
      return status;
    }
  }
  auto tensors = TensorsOf(response);
  std::erase_if(tensors, [](const auto& named) { return named.second->has_buffer(); });
  return WriteSafetensors(path, tensors);
}

absl::Status CallMethod(const CommandLine& line) {
  const pb::MethodDescriptor& method = *MoeService().FindMethodByName(line.command->method);
  const std::unique_ptr<pb::Message> request = NewMessage(method.input_type());
  const std::unique_ptr<pb::Message> response = NewMessage(method.output_type());
  absl::Status status = FillRequest(line, *request);
  if (status.ok()) status = Client(line.server, line.client).Call(*request, *response);
  if (!status.ok()) return status;
  return line.command->action == Action::kOp ? Save(*response, line.out) : Print(*response);
}

absl::Status PrintHealth(const CommandLine& line) {
  absl::Status status = Client(line.server, line.client).CheckHealth();
  if (status.ok()) std::cout << "SERVING\n";
  return status;
}

}  // namespace

absl::Status RunCommand(const CommandLine& line) {
  if (line.command->action == Action::kHealth) return PrintHealth(line);
  if (line.command->action == Action::kBench) return bench::Run(line);
  return CallMethod(line);
}

}  // namespace moed::cli
