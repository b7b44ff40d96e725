// What the host does once a kernel has set a GPU's status word.
#include <gmock/gmock.h>

#include <rapt/status.hpp>

#include "random_calls.hpp"

namespace rapt {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

TEST(Status, TheNextCallOnThatGpuThrowsOnceAndLaunchesNothing) {
  for (int seed = 0; seed < 200; ++seed) {
    bool launches = false;
    const auto run_on = [&](int gpu) {
      random_calls::run(seed, Device::cuda(gpu),
                        [&](const auto& call) { launches |= !call.launches.empty(); });
    };
    run_on(0);
    if (!launches) continue;
    *status_word(Device::cuda(0)) = 1;
    run_on(1);
    fake::state().launches.clear();
    EXPECT_THAT([&] { run_on(0); }, ThrowsMessage<std::exception>(HasSubstr("on cuda:0 met bad")));
    EXPECT_THAT(fake::state().launches, IsEmpty());
    run_on(0);
  }
}

TEST(Status, CheckErrorsThrowsForAnyGpu) {
  random_calls::run(0, Device::cuda(), [](const auto&) {});
  check_errors();
  *status_word(Device::cuda(2)) = 1;
  EXPECT_THAT(check_errors, ThrowsMessage<Error>(HasSubstr("on cuda:2 met bad")));
  check_errors();
}

}  // namespace
}  // namespace rapt
