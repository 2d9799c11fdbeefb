// Memory that the server shares with another process, which can change or cut it at any time.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/server/buffer_calls.h"
#include "moed/tests/server/fixture.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;

bool Exists(const std::string& name) { return std::filesystem::exists("/dev/shm" + name); }

// Copies one row of `width` F32 values from one slice to another.
OpCase RowCase(const std::string& from, const std::string& to, int width) {
  return {"Unpermute",
          "slot_rows { shape: [1, 1] ints: 0 }" +
              InBuffer("y", absl::StrCat("dtype: DTYPE_F32 shape: [1, ", width, "]"), from) +
              Into("x", to)};
}

using Regions = ServerTest;

TEST_P(Regions, NeedAUnixSocketOrTheFlag) {
  const SharedObject object(64);
  for (const bool allowed : {false, true}) {
    RestartWith({.limits = {.lanes = 1}, .access = {.allow_regions = allowed}});
    const BufferCalls over_tcp(connection());
    const StatusCode code = allowed ? StatusCode::kOk : StatusCode::kPermissionDenied;
    EXPECT_EQ(over_tcp.Import(object.Region()).status().code(), code);
    EXPECT_EQ(over_tcp.Export(over_tcp.NewHandle(8)).status().code(), code);
    EXPECT_EQ(Info().regions_allowed(), allowed);
    EXPECT_TRUE(InfoOf(unix_connection()).regions_allowed());
  }
}

TEST_P(Regions, HoldAnyInputAndOutputOfAnyOpAtOddOffsets) {
  const SharedObject object(10 << 20);
  const std::string handle = buffers().ImportedHandle(object.Region(4104));
  std::vector<OpCase> calls = {EveryInputAndOutput(21),
                               RouteCase(4200, 1, R"(want: "dense_weights")")};
  for (const auto& [tokens, width] : {std::pair(0, 8), {2, 3584}, {300, 46}}) {
    for (OpCase& call : EachOp(tokens, width, tokens)) calls.push_back(std::move(call));
  }
  for (const OpCase& call : calls) {
    const reference::Tensors expected = Answer(call);
    if (call.inputs.contains("x") && call.inputs.at("x").shape()[0] > 2) Soil(kForeignByte);
    EXPECT_OK(buffers().RunWithin(handle, call, expected)) << call.ToString();
  }
}

TEST_P(Regions, AReplaySeesWhatTheClientWroteBeforeItsCall) {
  for (const int width : {8, 30000, 300000, 1100000}) {
    const SharedObject object(size_t{8} * width);
    const std::string handle = buffers().ImportedHandle(object.Region());
    const std::span<char> in = object.bytes().first(size_t{4} * width);
    for (char byte = 1; byte < 5; ++byte) {
      std::memset(in.data(), byte, in.size());
      ASSERT_OK(StatusOf(RowCase(Slice(handle), Slice(handle, in.size()), width)));
      EXPECT_EQ(std::memcmp(in.data(), in.data() + in.size(), in.size()), 0) << width;
    }
    EXPECT_OK(buffers().Delete(handle));
  }
  EXPECT_EQ(Info().graphs().replays(), HasGraphs() ? 8 : 0);
}

TEST_P(Regions, ABadRegionIsRefusedAndTakesNothing) {
  Restart({.lanes = 1, .max_region_bytes = 1 << 20, .max_regions = 1});
  const SharedObject object(8192);
  const auto named = [](const std::string& name) {
    return "region { shared_memory { size: 1 name: \"" + name + "\" } }";
  };
  const std::vector<std::tuple<std::string, StatusCode, std::string>> requests = {
      {"", StatusCode::kInvalidArgument, "region: "},
      {object.Region(0, 0), StatusCode::kInvalidArgument, "region.shared_memory.size"},
      {object.Region(0, 8193), StatusCode::kInvalidArgument, "region.shared_memory.size"},
      {object.Region(8190, 3), StatusCode::kInvalidArgument, "region.shared_memory.size"},
      {object.Region(UINT64_MAX - 3, 8), StatusCode::kInvalidArgument, "region.shared_memory.size"},
      {object.Region(8, UINT64_MAX - 3), StatusCode::kResourceExhausted,
       "region.shared_memory.size"},
      {named(object.name() + "-missing"), StatusCode::kNotFound, "region.shared_memory.name"},
      {named(""), StatusCode::kInvalidArgument, "region.shared_memory.name"},
      {named("/../shm" + object.name()), StatusCode::kInvalidArgument, "region.shared_memory.name"},
      {named(object.name() + "\\0"), StatusCode::kInvalidArgument, "region.shared_memory.name"},
      {named("/moed-buffer-0"), StatusCode::kPermissionDenied, "region.shared_memory.name"},
      {"region { cuda_ipc { size: 1 ipc_handle: \"" + std::string(64, 'a') + "\" } }",
       StatusCode::kFailedPrecondition, "region.cuda_ipc"}};
  for (const auto& [text, code, field] : requests) {
    EXPECT_TRUE(Fails(buffers().Import(text).status(), code, field)) << text;
  }
  EXPECT_EQ(OneLine(Info().buffers()), "");
  const std::string handle = buffers().ImportedHandle(object.Region(100, 8));
  EXPECT_EQ(OneLine(Info().buffers()), "regions: 1 region_bytes: 8");
  EXPECT_TRUE(Fails(buffers().Read(Slice(handle, 0, 9)).status(), StatusCode::kInvalidArgument,
                    "slice.size"));
  EXPECT_TRUE(Fails(buffers().Export(handle).status(), StatusCode::kFailedPrecondition, "handle"));
  EXPECT_TRUE(
      Fails(buffers().Import(object.Region()).status(), StatusCode::kResourceExhausted, "handle"));
}

TEST_P(Regions, OnlyTheCallersOwnObjectsCanBeImported) {
  const SharedObject object(64);
  const Folder folder;
  const std::string link = object.name() + "-link";
  std::filesystem::create_symlink(folder.Write("file", "secret"), "/dev/shm" + link);
  EXPECT_TRUE(Fails(
      buffers().Import("region { shared_memory { size: 1 name: \"" + link + "\" } }").status(),
      StatusCode::kPermissionDenied, "region.shared_memory.name"));
  shm_unlink(link.c_str());
  // Only root can give its object to another user.
  if (fchown(object.file(), geteuid() + 1, -1) != 0) return;
  EXPECT_TRUE(Fails(buffers().Import(object.Region()).status(), StatusCode::kPermissionDenied,
                    "region.shared_memory.name"));
}

TEST_P(Regions, OneThatIsReadOnlyOrImportedTwiceIsNotOverwritten) {
  const SharedObject object(64);
  const std::string input = Slice(buffers().ImportedHandle(object.Region() + "read_only: true"));
  const std::string output = Slice(buffers().ImportedHandle(object.Region(32)));
  EXPECT_TRUE(Fails(buffers().Write(input, "a"), StatusCode::kPermissionDenied, "slice"));
  EXPECT_TRUE(Fails(StatusOf(RowCase(output, input, 8)), StatusCode::kPermissionDenied, "into[x]"));
  EXPECT_TRUE(Fails(StatusOf(RowCase(input, Slice(buffers().ImportedHandle(object.Region(28))), 8)),
                    StatusCode::kInvalidArgument, "into[x]: overlaps y.buffer by 4"));
  EXPECT_OK(StatusOf(RowCase(input, output, 8)));
}

TEST_P(Regions, OneWhoseOwnerHasLeftStillWorks) {
  std::string handle;
  {
    const SharedObject object(8);
    std::memcpy(object.bytes().data(), "rows", 4);
    handle = buffers().ImportedHandle(object.Region());
  }
  EXPECT_OK(StatusOf(RowCase(Slice(handle), Slice(handle, 4), 1)));
  EXPECT_EQ(buffers().Bytes(Slice(handle)), "rowsrows");
}

TEST_P(Regions, OneThatShrinksDuringCallsFailsOnlyItsOwn) {
  for (const int width : {2048, 50000, 500000, 1100000}) {
    const SharedObject object(size_t{8} * width);
    const std::string handle = buffers().ImportedHandle(object.Region());
    const OpCase call = RowCase(Slice(handle), Slice(handle, size_t{4} * width), width);
    std::atomic<int> calls = 0;
    const auto repeat = [&](const auto& step) {
      absl::Status status;
      while ((status = step()).ok()) ++calls;
      EXPECT_EQ(status.code(), StatusCode::kFailedPrecondition) << status;
    };
    {
      const std::jthread ops([&] { repeat([&] { return StatusOf(call); }); });
      const std::jthread reads(
          [&] { repeat([&] { return buffers().Read(Slice(handle)).status(); }); });
      EXPECT_TRUE(Eventually([&] { return calls > 5; }));
      EXPECT_EQ(ftruncate(object.file(), 1), 0);
    }
    // Growing back makes new pages, which a GPU would not see.
    EXPECT_EQ(ftruncate(object.file(), static_cast<off_t>(object.bytes().size())), 0);
    EXPECT_TRUE(Fails(StatusOf(call), StatusCode::kFailedPrecondition, "y.buffer"));
    EXPECT_OK(buffers().Delete(handle));
    EXPECT_OK(Check(RouteCase(4, 1)));
  }
}

TEST_P(Regions, IndicesThatChangeDuringACallReachNothingOutside) {
  constexpr size_t kWords = 2048;
  const SharedObject object(4 * kWords);
  const std::string handle = buffers().ImportedHandle(object.Region());
  const std::string form = "shape: [256, 8] dtype: DTYPE_I32";
  const HostTensor x = HostTensor::Filled(DType::kF32, {256, 16}, 1);
  const std::vector<OpCase> calls = {
      {"Unpermute", InBuffer("slot_rows", form, Slice(handle)), {{"y", x}}},
      {"Permute", "layout { num_experts: 8 }" + InBuffer("ids", form, Slice(handle)), {{"x", x}}},
      {"Permute", "layout { rows: 8 }" + InBuffer("slot_rows", form, Slice(handle)), {{"x", x}}},
      {"Permute",
       "layout { num_experts: 8 }" + Into("slot_rows", Slice(handle)),
       {{"x", x}, {"ids", HostTensor(DType::kI32, {256, 8})}}},
      {"Plan", "layout { num_experts: 32 }" +
                   InBuffer("mask", "shape: [256, 32] dtype: DTYPE_BOOL", Slice(handle))}};
  const std::jthread meddler([&](const std::stop_token& stop) {
    volatile int32_t* const words = reinterpret_cast<int32_t*>(object.bytes().data());
    for (size_t i = 0; !stop.stop_requested(); i = (i + 37) % kWords) {
      for (const int32_t value : {INT32_MAX, -2, 1}) words[i] = value;
    }
  });
  for (int turn = 0; turn < 10; ++turn) {
    for (const OpCase& call : calls) {
      const absl::Status status = StatusOf(call);
      EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
    }
  }
  EXPECT_OK(Check(PermuteCase(4, 8, 1)));
}

MOED_TEST_ON(Regions, "cpu", "fake", "cuda");

using HostExports = Regions;

TEST_P(HostExports, AWorkerSharesTheBytesUntilBothHandlesAreGone) {
  const std::string handle = buffers().NewHandleWith("rows....");
  const absl::StatusOr<v1::ExportBufferResponse> exported = buffers().Export(handle);
  ASSERT_OK(exported.status());
  const SharedObject mapped(exported->region().shared_memory());
  std::memcpy(mapped.bytes().data(), "R", 1);
  EXPECT_OK(StatusOf(RowCase(Slice(handle), Slice(handle, 4), 1)));
  EXPECT_OK(buffers().Delete(handle));
  EXPECT_TRUE(Exists(mapped.name()));
  EXPECT_OK(buffers().Delete(exported->buffer().handle()));
  EXPECT_FALSE(Exists(mapped.name()));
  EXPECT_EQ(std::string(mapped.bytes().data(), 8), "RowsRows");
}

// Nothing checks an exported object's size, so this is sure to touch the missing pages.
TEST_P(HostExports, AWorkerThatCutsItsBufferFailsOnlyThatBuffer) {
  const std::string handle = buffers().NewHandle(1 << 20);
  const absl::StatusOr<v1::ExportBufferResponse> exported = buffers().Export(handle);
  ASSERT_OK(exported.status());
  EXPECT_EQ(ftruncate(SharedObject(exported->region().shared_memory()).file(), 0), 0);
  EXPECT_TRUE(Fails(StatusOf(RowCase(Slice(handle), Slice(handle, 1 << 19), 1 << 17)),
                    StatusCode::kFailedPrecondition, "y.buffer"));
  EXPECT_OK(Check(RouteCase(4, 1)));
}

TEST_P(HostExports, TheNextServerRemovesOnlyWhatAKilledOneLeft) {
  const Folder folder;
  Moed moed({"--device=cpu", "--listen=unix:" + folder.Path("socket")});
  const Connection child(moed.Address());
  const auto export_one = [](const BufferCalls& calls) {
    return calls.Export(calls.NewHandle(8)).value().region().shared_memory().name();
  };
  const std::string orphan = export_one(BufferCalls(child));
  const std::string live = export_one(buffers());
  EXPECT_TRUE(Exists(orphan));
  moed.Stop(SIGKILL);
  Moed({"--device=cpu", kAnyPort}).Address();
  EXPECT_FALSE(Exists(orphan));
  EXPECT_TRUE(Exists(live));
}

MOED_TEST_ON(HostExports, "cpu");

// A process cannot open its own IPC handles, so the memory belongs to a second server.
class CudaIpc : public Regions {
 protected:
  static std::string RegionText(const v1::Region& region) {
    return "region { " + OneLine(region) + " }";
  }
};

TEST_P(CudaIpc, TwoProcessesShareABufferEvenWhenItsOwnerIsKilled) {
  const Folder folder;
  Moed moed({"--device=cuda:0", "--streams=1", "--listen=unix:" + folder.Path("socket")});
  const Connection child(moed.Address());
  const BufferCalls owner(child);
  const std::string owned = owner.NewHandleWith("rows........");
  const absl::StatusOr<v1::ExportBufferResponse> exported = owner.Export(owned);
  ASSERT_OK(exported.status());

  v1::Region bad = exported->region();
  bad.mutable_cuda_ipc()->set_size((2 << 20) + 1);
  EXPECT_TRUE(Fails(buffers().Import(RegionText(bad)).status(), StatusCode::kInvalidArgument,
                    "region.cuda_ipc.size"));
  bad.mutable_cuda_ipc()->set_ipc_handle(std::string(64, 0));
  EXPECT_TRUE(Fails(buffers().Import(RegionText(bad)).status(), StatusCode::kInvalidArgument,
                    "region.cuda_ipc.ipc_handle"));

  const std::string handle = buffers().ImportedHandle(RegionText(exported->region()));
  EXPECT_OK(buffers().Delete(buffers().ImportedHandle(RegionText(exported->region()))));
  EXPECT_OK(StatusOf(RowCase(Slice(handle), Slice(handle, 4), 1)));
  EXPECT_EQ(owner.Bytes(Slice(owned)), "rowsrows....");
  moed.Stop(SIGKILL);
  EXPECT_OK(StatusOf(RowCase(Slice(handle), Slice(handle, 8), 1)));
  EXPECT_EQ(buffers().Bytes(Slice(handle)), "rowsrowsrows");
  EXPECT_OK(buffers().Delete(handle));
  EXPECT_OK(Check(RouteCase(4, 1)));
}

MOED_TEST_ON(CudaIpc, "cuda");

}  // namespace
}  // namespace moed::test
