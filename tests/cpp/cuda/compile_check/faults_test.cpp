// The compile check must notice each fault in real compiler output, whatever NVRTC's wording.
#include "faults.hpp"

#include <gmock/gmock.h>

#include <array>

#include "cuda/runtime/compiler.hpp"

namespace rapt::cuda {
namespace {

using testing::Contains;
using testing::HasSubstr;

std::vector<std::string> faults_in(const char* text, int shared_bytes = 0) {
  const std::array sources{SourceFile{"kernel.cu", text}};
  const std::array<std::byte, 4> config{};
  const KernelSpec spec{"kernel.cu", "kernel", config, 1024, shared_bytes};
  const Compiler compiler(Compiler::kNewestMajorVersion, sources);
  return faults_of(spec, compiler.compile(spec, 90).log, {.shared_bytes = 1000}, Spills::fail);
}

TEST(CompileCheck, CountsStaticAndDynamicSharedMemory) {
  const char* text = R"(extern "C" __global__ void kernel(int* out) {
    __shared__ volatile int staged[100];
    staged[threadIdx.x] = 1;
    *out = staged[0];
  })";
  EXPECT_THAT(faults_in(text, 600), testing::IsEmpty());
  EXPECT_THAT(faults_in(text, 601), Contains(HasSubstr("1001 bytes of shared memory")));
}

TEST(CompileCheck, NoticesAMissingEntryPoint) {
  EXPECT_THAT(faults_in("__global__ void kernel() {}"), Contains(HasSubstr("entry point")));
}

TEST(CompileCheck, NoticesLocalMemory) {
  EXPECT_THAT(faults_in(R"(extern "C" __global__ void kernel(int* data) {
    int counts[256] = {};
    for (int i = 1; i < *data; ++i) ++counts[data[i]];
    *data = counts[data[1]];
  })"),
              Contains(HasSubstr("local memory")));
}

TEST(CompileCheck, NoticesSpillsAndTooManyRegisters) {
  const std::string body = R"( kernel(volatile int* data) {
    int held[100];
    _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = data[i];
    _Pragma("unroll") for (int i = 0; i < 100; ++i) data[i] = held[i];
  })";
  const std::string head = R"(extern "C" __global__ void )";
  EXPECT_THAT(faults_in((head + "__launch_bounds__(1024)" + body).c_str()),
              Contains(HasSubstr("spills")));
  EXPECT_THAT(faults_in((head + body).c_str()), Contains(HasSubstr("registers in a block")));
}

TEST(CompileCheck, NoticesSerialisedWgmma) {
  // It reads an accumulator while the product is still in flight.
  EXPECT_THAT(faults_in(R"(extern "C" __global__ void kernel(float* out, long long tile) {
    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
    for (int step = 0; step < 2; ++step) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, "
                   "1, 1, 1, 0, 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
      d[0] *= out[step];
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
    *out = d[0] + d[1] + d[2] + d[3];
  })"),
              Contains(HasSubstr("serialized")));
}

}  // namespace
}  // namespace rapt::cuda
