// A quantile of |x| per sample, by a radix select over its bits. It also compiles for the host, for the tests.
//
// Each pass counts one digit of the keys that share the digits found so far. The counts are integers, so the result
// doesn't depend on the order of the atomics. `block.for_each_thread(f)` runs `f(thread)` on all of a block's threads,
// and then waits for them. It is the only barrier, and no thread keeps local state from one `for_each_thread` to the
// next.
#pragma once

#include <algorithm>

#include "entry.h"
#include "scalar.h"

namespace ddpm::gpu {

DDPM_INLINE void atomic_add(uint32_t& to, uint32_t x) { DDPM_DEVICE_OR_HOST(atomicAdd(&to, x), to += x); }
DDPM_INLINE void atomic_max(uint32_t& to, uint32_t x) { DDPM_DEVICE_OR_HOST(atomicMax(&to, x), to = to > x ? to : x); }

// A block's shared memory.
struct SharedStorage {
  static constexpr int kGroup = 32, kGroups = Histogram::kBins / kGroup;
  // A rank counts down from the largest key, and starts at one.
  struct RankLocation {
    uint32_t index, rank;
  };
  uint32_t counts[Histogram::kBins], group_counts[kGroups];
  RankLocation group, bin;
  Extremes extremes;
};

template <class Block>
class Selector {
 public:
  DDPM_INLINE Selector(const Selection& selection, Block block, SharedStorage& storage, int64_t sample)
      : selection_(selection), block_(block), storage_(storage), sample_(sample), rank_(selection.top) {}

  // Selects the quantile of a short sample in one block.
  DDPM_INLINE void select() {
    DDPM_UNROLL
    for (int pass = 0; pass < Histogram::kPasses; ++pass) count(pass, 0, selection_.count_runs()), extend_prefix(pass);
    finish();
  }

  // One pass over one chunk of a long sample.
  DDPM_INLINE void count_chunk(int pass, uint32_t chunk) {
    constexpr uint32_t kRuns = Selection::kChunk / kRun;
    restore_prefix(pass);
    count(pass, chunk * kRuns,
          (chunk + 1) * kRuns < selection_.count_runs() ? (chunk + 1) * kRuns : selection_.count_runs());
    Histogram& histogram = selection_.get_histograms()[sample_];
    block_.for_each_thread([&](int thread) {
      for (int i = thread; i < Histogram::kBins; i += block_.threads)
        if (storage_.counts[i]) atomic_add(histogram.counts[pass][i], storage_.counts[i]);
      if (thread == 0 && pass == kLast) merge(histogram.extremes, storage_.extremes);
    });
  }

  // After the last pass over every chunk.
  DDPM_INLINE void finish_chunks() { restore_prefix(Histogram::kPasses), finish(); }

 private:
  static constexpr int kRun = Selection::kRun, kLast = Histogram::kPasses - 1;
  static constexpr uint32_t kInfinity = 0x7f800000;
  const Selection& selection_;
  const Block block_;
  SharedStorage& storage_;
  const int64_t sample_;
  uint32_t prefix_ = 0, rank_;  // the digits found so far, and the rank among keys with that prefix

  // A key's 31 bits make digits of 11, 10 and 10.
  static DDPM_INLINE int get_shift(int pass) { return 10 * (kLast - pass); }
  static DDPM_INLINE uint32_t max_of(uint32_t a, uint32_t b) { return a > b ? a : b; }
  static DDPM_INLINE void merge(Extremes& into, const Extremes& part) {
    if (part.max_key) atomic_max(into.max_key, part.max_key);
    if (part.inverted_next) atomic_max(into.inverted_next, part.inverted_next);
  }

  // The bits of |x|, compared as integers, have the order of |x|, with NaN largest. Zero padding changes no rank.
  DDPM_INLINE void fetch(uint32_t run, uint32_t (&keys)[kRun]) const {
    struct alignas(16) Uint4 {
      uint32_t words[4];
    };
    const uint32_t* from = reinterpret_cast<const uint32_t*>(selection_.x) + sample_ * selection_.length + run * kRun;
    const uint32_t remaining = selection_.length - run * kRun;
    if (remaining >= kRun && reinterpret_cast<uintptr_t>(from) % alignof(Uint4) == 0) {
      const Uint4 halves[] = {reinterpret_cast<const Uint4*>(from)[0], reinterpret_cast<const Uint4*>(from)[1]};
      DDPM_UNROLL
      for (int i = 0; i < kRun; ++i) keys[i] = halves[i / 4].words[i % 4] & 0x7fffffff;
    } else {
      DDPM_UNROLL
      for (uint32_t i = 0; i < kRun; ++i) keys[i] = i < remaining ? from[i] & 0x7fffffff : 0;
    }
  }

  // The first pass over a long sample records the upper 16 bits of each run's largest key. For a high quantile, later
  // passes then skip nearly every run.
  DDPM_INLINE void count(int pass, uint32_t begin, uint32_t end) {
    block_.for_each_thread([&](int thread) {
      for (int i = thread; i < Histogram::kBins; i += block_.threads) storage_.counts[i] = 0;
      if (thread == 0) storage_.extremes = {};
    });
    uint16_t* run_maxima =
        selection_.scratch ? selection_.get_run_maxima() + sample_ * selection_.count_runs() : nullptr;
    const uint32_t span = uint32_t(1) << (pass ? get_shift(pass - 1) : 31);
    block_.for_each_thread([&](int thread) {
      Extremes local{};
      for (uint32_t run = begin + thread; run < end; run += block_.threads) {
        if (run_maxima && pass > 0 && run_maxima[run] < prefix_ >> 16) continue;
        uint32_t keys[kRun], run_max = 0;
        fetch(run, keys);
        DDPM_UNROLL
        for (int i = 0; i < kRun; ++i) {
          if (keys[i] - prefix_ < span) atomic_add(storage_.counts[(keys[i] - prefix_) >> get_shift(pass)], 1);
          if (keys[i] >= prefix_ + span) local.inverted_next = max_of(local.inverted_next, ~keys[i]);
          run_max = max_of(run_max, keys[i]);
        }
        local.max_key = max_of(local.max_key, run_max);
        if (run_maxima && pass == 0) run_maxima[run] = uint16_t(run_max >> 16);
      }
      if (pass == kLast) merge(storage_.extremes, local);
    });
  }

  // Finds the bin that contains `rank`. Exactly one thread writes `found`.
  template <int Size>
  static DDPM_INLINE void locate(const uint32_t* counts, int local, uint32_t rank, SharedStorage::RankLocation& found) {
    if (local >= Size) return;
    uint32_t above = 0;
    for (int i = 0; i < Size; ++i) above += i > local ? counts[i] : 0;
    if (above < rank && rank - above <= counts[local]) found = {uint32_t(local), rank - above};
  }

  // Appends the digit that a pass's counts select to the prefix.
  DDPM_INLINE void extend_prefix(int pass) {
    constexpr int kGroup = SharedStorage::kGroup, kGroups = SharedStorage::kGroups;
    block_.for_each_thread([&](int thread) {
      if (thread >= kGroups) return;
      uint32_t total = 0;
      for (int i = 0; i < kGroup; ++i)
        total += storage_.counts[thread * kGroup + (thread + i) % kGroup];  // rotated to avoid bank conflicts
      storage_.group_counts[thread] = total;
    });
    block_.for_each_thread([&](int thread) { locate<kGroups>(storage_.group_counts, thread, rank_, storage_.group); });
    block_.for_each_thread([&](int thread) {
      locate<kGroup>(storage_.counts + storage_.group.index * kGroup, thread, storage_.group.rank, storage_.bin);
    });
    // Neither is written again before the next barrier.
    prefix_ += (storage_.group.index * kGroup + storage_.bin.index) << get_shift(pass), rank_ = storage_.bin.rank;
  }

  // Each block recomputes the earlier digits, which saves a launch between passes.
  DDPM_INLINE void restore_prefix(int passes) {
    const Histogram& histogram = selection_.get_histograms()[sample_];
    for (int pass = 0; pass < passes; ++pass) {
      block_.for_each_thread([&](int thread) {
        for (int i = thread; i < Histogram::kBins; i += block_.threads) storage_.counts[i] = histogram.counts[pass][i];
        if (thread == 0 && pass == kLast) storage_.extremes = histogram.extremes;
      });
      extend_prefix(pass);
    }
  }

  // `prefix_` is now the whole key. The next larger key is a tie, in the last histogram, or above its range.
  DDPM_INLINE void finish() {
    const uint32_t digit = prefix_ % (1 << get_shift(kLast - 1));
    block_.for_each_thread([&](int thread) {
      for (uint32_t i = digit + 1 + thread; i < Histogram::kBins; i += block_.threads)
        if (storage_.counts[i]) return atomic_max(storage_.extremes.inverted_next, ~(prefix_ - digit + i));
    });
    block_.for_each_thread([&](int thread) {
      if (thread > 0) return;
      const float below = bits_to_float(prefix_),
                  above = rank_ > 1 || selection_.top == 1 ? below : bits_to_float(~storage_.extremes.inverted_next);
      const float increment = DDPM_DEVICE_OR_HOST(__fmul_rn(selection_.weight, above - below),
                                                  selection_.weight * (above - below));  // unfused
      const float quantile = selection_.weight == 0 || above == below ? below : below + increment;
      selection_.quantiles[sample_] =
          storage_.extremes.max_key > kInfinity ? NAN : fminf(fmaxf(quantile, selection_.low), selection_.high);
    });
  }
};

// The per-block bodies of the three kernels.
struct SelectSingleBlock {
  template <class Block>
  static DDPM_INLINE void run(const Selection& s, Block block, SharedStorage& storage, uint32_t index) {
    Selector(s, block, storage, index).select();
  }
};

template <int Pass>
struct CountChunk {
  template <class Block>
  static DDPM_INLINE void run(const Selection& s, Block block, SharedStorage& storage, uint32_t index) {
    Selector(s, block, storage, index / s.count_chunks()).count_chunk(Pass, index % s.count_chunks());
  }
};

struct FinishChunks {
  template <class Block>
  static DDPM_INLINE void run(const Selection& s, Block block, SharedStorage& storage, uint32_t index) {
    Selector(s, block, storage, index).finish_chunks();
  }
};

constexpr int kMaxSelectThreads = 1024;

template <class Grid>
void launch_selection(Grid& grid, const Selection& s) {
  constexpr int kChunkThreads = 512;
  if (!s.scratch) {
    const int threads = std::clamp<int>((s.count_runs() + 31) / 32 * 32, SharedStorage::kGroups, kMaxSelectThreads);
    return grid.template launch_blocks<SelectSingleBlock>(s, s.samples, threads);
  }
  grid.fill_zero(s.get_histograms(), s.samples * sizeof(Histogram));
  grid.template launch_blocks<CountChunk<0>>(s, s.samples * s.count_chunks(), kChunkThreads);
  grid.template launch_blocks<CountChunk<1>>(s, s.samples * s.count_chunks(), kChunkThreads);
  grid.template launch_blocks<CountChunk<2>>(s, s.samples * s.count_chunks(), kChunkThreads);
  grid.template launch_blocks<FinishChunks>(s, s.samples, kChunkThreads);
}

}  // namespace ddpm::gpu
