// Selects the kernel body for a launch. Each alternative is one more kernel to compile per architecture.
#pragma once

#include "bodies.h"

namespace ddpm::gpu {

// Whether every operand divides into aligned groups of `width` elements, with 32-bit group indices.
inline bool can_vectorize(const Launch& launch, int width) {
  const int64_t max_extent = int64_t(INT32_MAX) * width;
  const auto is_vectorizable = [&](const Operand& o) {
    return !o.data || (o.dense && o.sample_stride % width == 0 && launch.samples * o.sample_stride <= max_extent &&
                       reinterpret_cast<uintptr_t>(o.data) % (width * get_element_size(o.dtype)) == 0);
  };
  return launch.length % width == 0 && launch.t.frame_length % width == 0 &&
         launch.samples * launch.length <= max_extent && std::all_of(launch.in, launch.in + kSlots, is_vectorizable) &&
         std::all_of(launch.out, launch.out + kSlots, is_vectorizable);
}

// Calls `grid.map<Body>(arguments)` or `grid.sum<Body>(arguments)` with the body that matches the launch.
template <class Op, class Grid>
class BodyDispatcher {
 public:
  BodyDispatcher(Grid& grid, const KernelLaunch& kernel_launch)
      : grid_(grid), kernel_launch_(kernel_launch), launch_(kernel_launch.launch) {}

  void start() {
    const DType common = launch_.drawn == kNoDType || launch_.drawn == launch_.common ? launch_.common : kNoDType;
    if (common != kNoDType && can_vectorize(launch_, Op::kLight ? 16 / get_element_size(common) : kMinWidth))
      common == kFloat16 ? start_packed<Half>() : common == kBFloat16 ? start_packed<BFloat>() : start_packed<float>();
    else if (can_vectorize(launch_, kMinWidth))
      start_mixed();
    else
      start_body<StridedAccess>();
  }

 private:
  Grid& grid_;
  const KernelLaunch& kernel_launch_;
  const Launch& launch_;

  template <class T>
  void start_packed() {
    constexpr int kWidth = Op::kLight ? 16 / sizeof(T) : kMinWidth;  // width 8 would reduce a heavy op's occupancy
    dispatch_features<Op>(launch_,
                          [&](auto allowed) { start_body<PackedAccess<T, kWidth, decltype(allowed)::value>>(); });
  }

  void start_mixed() {
    if constexpr (Op::kLight)
      dispatch_features<Op>(launch_, [&](auto allowed) { start_body<MixedAccess<decltype(allowed)::value>>(); });
    else
      start_body<MixedAccess<Op::kAll>>();
  }

  template <class Access>
  void start_body() {
    const Arguments<typename Access::Index> a(launch_, kernel_launch_.philox, kernel_launch_.partials, Access::kWidth);
    if constexpr (Op::kSumCount > 0)
      grid_.template sum<SumBody<Op, Access>>(a);
    else if constexpr (Op::kNoise < 0)
      grid_.template map<MapBody<Op, Access>>(a);
    else if (launch_.drawn == kNoDType)
      grid_.template map<MapBody<Op, Access>>(a);
    else
      grid_.template map<NoisyBody<Op, Access>>(a);
  }
};

}  // namespace ddpm::gpu
