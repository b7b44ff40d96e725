// Kernels report bad lengths or pages by setting their GPU's status word. It is pinned host memory,
// so reading and clearing it needs no stream, and adds nothing to a graph that is being captured.
#include <mutex>

#include "core/backend.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/runtime.hpp"

namespace rapt::cuda {

/// Until a word is allocated, `check_errors` must not open the driver: there may be none.
static std::atomic<bool> any_word = false;

std::int32_t* status_word(int device) {
  const Driver& driver = Driver::get();
  std::atomic<std::int32_t*>& word = driver.gpu(device).status_word;
  if (word != nullptr) return word;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (word != nullptr) return word;

  const RelaxedCapture relaxed;
  // The memory lives as long as its context, and every other context of the GPU can reach it.
  const CurrentContext primary(device, CurrentContext::Choice::primary);
  void* memory = nullptr;
  driver.check(driver.cuMemHostAlloc(&memory, sizeof(std::int32_t),
                                     CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE),
               "allocating a status word");
  any_word = true;
  return word = new (memory) std::int32_t{0};
}

void throw_if_set(std::int32_t* word, int device) {
  const std::atomic_ref status(*word);
  if (status.load(std::memory_order_relaxed) == 0 || status.exchange(0) == 0) return;
  fail(Error::Kind::lengths,
       "an earlier call of attention, append_kv, rotary or cross_entropy on cuda:", device,
       " met bad lengths, pages, positions or targets, and their results are NaN: cu_seqlens "
       "must rise and stay within their tensors, and cu_seqlens_q must start at 0; "
       "seqlens_q and seqlens_k, with any new tokens, must lie between 0 and the rows "
       "that a sequence and any mask, bias or rotary table hold; and the entries of "
       "page_table that are in use, and slots, must lie within the pool, and token_positions "
       "within the rotary tables; score_mod and mask_mod must "
       "keep their indices in range, and not divide an integer by 0; a block mask's lists must "
       "be in range, and its buffer large enough; the positions of rotary must lie within its "
       "tables; and each target of cross_entropy must be a class, or ignore_index");
}

void check_errors() {
  if (!any_word) return;
  const Driver& driver = Driver::get();
  for (int device = 0; device < std::ssize(driver.gpus); ++device) {
    std::int32_t* const word = driver.gpus[device].status_word;
    if (word == nullptr) continue;
    // Waiting for a primary context waits for its green contexts too.
    for (const auto choice : {CurrentContext::Choice::primary, CurrentContext::Choice::callers}) {
      const CurrentContext context(device, choice);
      driver.check(driver.cuCtxSynchronize(), "waiting for a GPU");
    }
    throw_if_set(word, device);
  }
}

}  // namespace rapt::cuda
