// Every op takes this one path: the messages' descriptors say which tensors and options exist.

#include "moed/client/cli/run_command.h"

#include <iostream>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/util/json_util.h"
#include "moed/bench/calls/bench.h"
#include "moed/client/cli/place_command.h"
#include "moed/client/cli/replace_file.h"
#include "moed/client/cli/safetensors.h"
#include "moed/client/cpp/options.h"
#include "moed/client/cpp/tensors.h"
#include "moed/client/cpp/transport/messages.h"
#include "moed/common/grpc_versions.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/checkpoint.h"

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
    tensors[std::string(field->name())] = static_cast<const v1::Tensor*>(&tensor);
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
      absl::StatusOr<v1::Tensor> tensor = transport::HoldsIds(name)
                                              ? ToIds(stored, file->DataOf(stored))
                                              : ToTensor(stored, file->DataOf(stored));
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

absl::Status AddModel(const ModelOptions& model, pb::Message& request) {
  const size_t given = TensorsOf(request).size();
  MOED_RETURN_IF_ERROR(ApplyModel(model, request));
  if (TensorsOf(request).size() < given) {
    std::cerr << "moectl: skipped weights, as " << model.model_type
              << " applies them before the experts\n";
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Tensor> ReadBias(const CommandLine& line) {
  if (!line.layer.has_value()) {
    return absl::InvalidArgumentError("--model=FOLDER with --layer takes it from a checkpoint");
  }
  MOED_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(line.model));
  MOED_ASSIGN_OR_RETURN(const std::vector<float> bias, checkpoint.ReadScoreBias(*line.layer));
  return F32Tensor({static_cast<int>(bias.size())}, bias);
}

// Fills the tensors that ApplyModel has left empty.
absl::Status AddModelsInputs(const CommandLine& line, const ModelOptions& model,
                             pb::Message& request) {
  const auto tensors = TensorsOf(request);
  for (const std::string& name : model.inputs) {
    if (!tensors.contains(name) || tensors.at(name)->ByteSizeLong() > 0) continue;
    const absl::StatusOr<v1::Tensor> stored =
        name == "bias" ? ReadBias(line) : absl::InvalidArgumentError("it is in the checkpoint");
    if (!stored.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat(model.model_type, " routes with the tensor ", name,
                       ", which no --in file has (", stored.status().message(),
                       "); to go without it, add --options='{\"", name, "\": null}'"));
    }
    request.GetReflection()
        ->MutableMessage(&request, TensorField(request, name))
        ->CopyFrom(*stored);
  }
  return absl::OkStatus();
}

absl::Status FillRequest(const CommandLine& line, pb::Message& request) {
  for (auto path = line.in.rbegin(); path != line.in.rend(); ++path) {
    if (absl::Status status = AddFile(*path, *line.command, request); !status.ok()) return status;
  }
  ModelOptions model;
  if (!line.model.empty()) {
    MOED_ASSIGN_OR_RETURN(model, LoadModelConfig(line.model, line.layer));
    MOED_RETURN_IF_ERROR(AddModel(model, request));
  }
  auto* forward = dynamic_cast<v1::ForwardRequest*>(&request);
  if (forward != nullptr && line.layer.has_value()) forward->set_layer(*line.layer);
  for (const std::string& options : line.options) {
    const absl::Status status = ApplyOptions(options, request);
    if (!status.ok()) return Within("--options", status);
  }
  MOED_RETURN_IF_ERROR(AddModelsInputs(line, model, request));
  // Readable inputs can bring readable outputs, which a safetensors file cannot hold.
  for (const auto& [name, tensor] : TensorsOf(request)) {
    if (!tensor->floats().empty() || !tensor->ints().empty()) {
      return absl::InvalidArgumentError("--options: " + name + ": is a tensor; give it with --in");
    }
  }
  return absl::OkStatus();
}

absl::Status Print(const pb::Message& message, std::ostream& out = std::cout) {
  pb::util::JsonPrintOptions format;
  format.add_whitespace = true;
  grpc_versions::PrintDefaults(format);
  format.preserve_proto_field_names = true;
  std::string json;
  const bool printed =
      pb::util::MessageToJsonString(message, &json, format).ok() && out << json << std::flush;
  return printed ? absl::OkStatus() : absl::DataLossError("cannot write to standard output");
}

absl::Status Save(const pb::Message& response, const std::string& path) {
  const pb::Reflection& reflection = *response.GetReflection();
  const pb::FieldDescriptor* timing = response.GetDescriptor()->FindFieldByName("timing");
  if (reflection.HasField(response, timing)) {
    MOED_RETURN_IF_ERROR(Print(reflection.GetMessage(response, timing),
                               IsStandardOutput(path) ? std::cerr : std::cout));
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
  if (line.command->action == Action::kPlace) return Place(line);
  if (line.command->action == Action::kBench)
    return bench::Run(line.server, line.client, line.bench);
  return CallMethod(line);
}

}  // namespace moed::cli
