// The per-thread bodies of the elementwise kernels. They also compile for the host, for the tests.
//
// A body's `run` returns false for a timestep that has no valid row.
#pragma once

#include <algorithm>

#include "access.h"

namespace ddpm::gpu {

// `kWidth` elements, from their loads to their stores. Loads are issued on construction, so that they are
// in flight while the thread computes noise.
template <class Op, class Access>
struct ElementGroup {
  using Index = typename Access::Index;
  using Raw = typename Access::Raw;
  using Context = typename Op::Context;
  static constexpr int kWidth = Access::kWidth;
  static constexpr uint32_t kAllowed = Access::kAllowed & Op::kAll;
  ElementIndex<Index> index;
  Access access;
  Raw raw[kSlots];

  ElementGroup() = default;
  DDPM_INLINE ElementGroup(const Arguments<Index>& a, ElementIndex<Index> index, bool drawn)
      : index(index), access(a, index) {
    const uint32_t features = get_features<Op, kAllowed>(a.launch);
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k)
      raw[k] = features & inputs(k) && !(drawn && k == Op::kNoise) ? access.fetch(a.launch.in[k]) : Raw{};
  }

  static DDPM_INLINE uint32_t get_features_with_noise(const Arguments<Index>& a, bool drawn) {
    return get_features<Op, kAllowed>(a.launch) | (drawn ? inputs(Op::kNoise < 0 ? 0 : Op::kNoise) : 0);
  }

  // Loads `context`, unless an earlier group of the same sample has cached it.
  DDPM_INLINE bool load_context(const Arguments<Index>& a, bool drawn, bool is_cached, Context& context) const {
    const uint32_t features = get_features_with_noise(a, drawn);
    if (is_cached && !(features & kRowPerFrame)) return true;
    const Index frame =
        features & kRowPerFrame ? a.by_frames.divide(a.by_frame_length.divide(index.offset).quotient).remainder : 0;
    return load<Op>(context, a.launch, features, index.sample, frame);
  }

  DDPM_INLINE void finish(const Arguments<Index>& a, Context context, bool drawn, const Raw& noise, float* sums) const {
    context.features = get_features_with_noise(a, drawn);  // recomputed: a loop hides absent inputs from the compiler
    ElementsOf<LaneGroup<kWidth>> all{};
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      if (drawn && k == Op::kNoise)
        Access::unpack(a.launch.drawn, noise, all.in[k].values);
      else if (kAllowed & inputs(k))
        Access::unpack(a.launch.in[k].dtype, raw[k], all.in[k].values);
    }
    if constexpr (Op::kAnyLanes) {
      DDPM_UNROLL
      for (int k = 0; k < kSlots; ++k) DDPM_UNROLL
      for (int i = 0; i < kWidth; ++i)
        if (kAllowed & inputs(k)) force_evaluation(all.in[k].values[i]);
      Op::apply(context, all);
    } else {
      DDPM_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        Elements e{};
        DDPM_UNROLL
        for (int k = 0; k < kSlots; ++k) e.in[k] = all.in[k].values[i];
        Op::apply(context, e);
        DDPM_UNROLL
        for (int k = 0; k < kSlots; ++k) all.out[k].values[i] = e.out[k];
        DDPM_UNROLL
        for (int k = 0; k < kSums; ++k)
          if (k < Op::kSumCount) sums[k] += e.terms[k];
      }
    }
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k)
      if (context.has_output(k)) access.store(a.launch.out[k], all.out[k].values);
  }
};

template <class Index>
DDPM_INLINE ElementIndex<Index> get_element_index(const Arguments<Index>& a, Index group) {
  const Division<Index> division = a.by_length.divide(group);
  return {division.quotient, division.remainder};
}

// One group per thread.
template <class Op, class Access>
struct MapBody {
  using Index = typename Access::Index;
  static constexpr bool kLimitsRegisters = false;

  static int64_t count_threads(const Arguments<Index>& a) { return a.count; }

  static DDPM_INLINE bool run(const Arguments<Index>& a, Index thread) {
    if (thread >= a.count) return true;
    const ElementGroup<Op, Access> group(a, get_element_index(a, thread), false);
    typename Op::Context context;
    if (!group.load_context(a, false, false, context)) return false;
    group.finish(a, context, false, {}, nullptr);
    return true;
  }
};

constexpr int count_bits(uint32_t bits) { return bits ? (bits & 1) + count_bits(bits >> 1) : 0; }

// A thread computes one Philox counter value for `kWidth` adjacent subsequences. The four output lanes map to four
// groups a stride apart, so every lane is used and every access is vectorized.
template <class Op, class Access>
struct NoisyBody {
  using Index = typename Access::Index;
  using Raw = typename Access::Raw;
  static constexpr int kWidth = Access::kWidth, kLanes = 4;
  // How many groups are fetched at once: all four if they have few inputs. Otherwise a loop saves registers and code.
  static constexpr int kFetched = count_bits(ElementGroup<Op, Access>::kAllowed & (inputs(kSlots) - 1)) - 1;
  static constexpr int kPrefetchCount = kWidth > 1 && kFetched <= 2 ? kLanes : 1;
  static constexpr bool kLimitsRegisters = Access::kUniformDType;

  static int64_t count_threads(const Arguments<Index>& a) {
    return (a.count + kLanes * a.stride - 1) / (kLanes * a.stride) * a.stride;
  }

  // Rounded and packed as if it had been fetched, which for half types takes half the registers.
  static DDPM_INLINE void draw(const Arguments<Index>& a, Index round_index, uint32_t subsequence, Raw* noise) {
    float z[kLanes][kWidth];
    DDPM_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const Words words = a.philox.generate_words(round_index, subsequence + i);
      DDPM_UNROLL
      for (int lane = 0; lane < kLanes; lane += 2) {
        const Normals pair = box_muller(words.lane[lane], words.lane[lane + 1]);
        z[lane][i] = pair.sine, z[lane + 1][i] = pair.cosine;
      }
    }
    DDPM_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) noise[lane] = Access::pack(a.launch.drawn, z[lane]);
  }

  static DDPM_INLINE bool run(const Arguments<Index>& a, Index thread) {
    const auto [round_index, column] = a.by_stride.divide(thread);
    Index next = kLanes * round_index * a.stride + column;
    if (next >= a.count) return true;
    ElementGroup<Op, Access> groups[kPrefetchCount];
    DDPM_UNROLL
    for (int i = 0; i < kPrefetchCount; ++i)  // an out-of-range group reloads the first one, and is never stored
      groups[i] = {a, get_element_index(a, next + i * a.stride < a.count ? next + i * a.stride : next), true};
    // Before the noise: without a branch here, the compiler moves the fetches down to their first use.
    typename Op::Context context;
    if (!groups[0].load_context(a, true, false, context)) return false;
    Index sample = groups[0].index.sample;
    Raw noise[kLanes];
    draw(a, round_index, uint32_t(column) * kWidth, noise);
    DDPM_PRAGMA_UNROLL(kPrefetchCount)
    for (int lane = 0; lane < kLanes; ++lane) {
      const ElementGroup<Op, Access>& group = groups[lane % kPrefetchCount];
      if (lane > 0 && !group.load_context(a, true, group.index.sample == sample, context)) return false;
      sample = group.index.sample;
      group.finish(a, context, true, noise[0], nullptr);
      if (lane == kLanes - 1 || (next += a.stride) >= a.count) break;
      if constexpr (kPrefetchCount == 1) groups[0] = {a, get_element_index(a, next), true};
      noise[0] = noise[1], noise[1] = noise[2], noise[2] = noise[3];  // dynamic indexing would use local memory
    }
    return true;
  }
};

// A block takes one chunk of one sample, and each of its threads adds its part to `sums`.
template <class Op, class Access>
struct SumBody {
  using Index = typename Access::Index;
  static constexpr int kWidth = Access::kWidth, kSumCount = Op::kSumCount;
  static constexpr Index kGroups = kChunk / kWidth;

  static int get_block_size(const Arguments<Index>& a, int max_threads) {
    return int(std::clamp<int64_t>((a.length + 31) / 32 * 32, 32, max_threads));
  }

  // All elements of a group come from one Philox lane, so the other three are discarded.
  static DDPM_INLINE typename Access::Raw draw(const Arguments<Index>& a, Index group) {
    const auto [stride_index, column] = a.by_stride.divide(group);
    float z[kWidth];
    DDPM_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const Words w = a.philox.generate_words(stride_index / 4, uint32_t(column) * kWidth + i);
      const Normals pair =
          box_muller(stride_index & 2 ? w.lane[2] : w.lane[0], stride_index & 2 ? w.lane[3] : w.lane[1]);
      z[i] = stride_index & 1 ? pair.cosine : pair.sine;
    }
    return Access::pack(a.launch.drawn, z);
  }

  static DDPM_INLINE bool run(const Arguments<Index>& a, uint32_t block, int thread, int threads, float* sums) {
    const uint32_t chunks = uint32_t(a.partials.chunks);
    const Index sample = block / chunks, begin = block % chunks * kGroups;
    const Index end = begin + kGroups < a.length ? begin + kGroups : a.length;
    const bool drawn = Op::kNoise >= 0 && a.launch.drawn != kNoDType;
    typename Op::Context context;
    DDPM_PRAGMA_UNROLL(1)
    for (Index offset = begin + thread; offset < end; offset += threads) {
      const ElementGroup<Op, Access> group(a, {sample, offset}, drawn);
      const auto noise = drawn ? draw(a, sample * a.length + offset) : typename Access::Raw{};
      if (!group.load_context(a, drawn, offset != begin + thread, context)) return false;
      group.finish(a, context, drawn, noise, sums);
    }
    return true;
  }
};

}  // namespace ddpm::gpu
