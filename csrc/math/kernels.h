// Every kernel's elementwise formula, for the CPU and CUDA. ddpm_fast/backends/formulas.py has the Python versions.
#pragma once

#include "bound.h"
#include "linear.h"
#include "steps.h"

namespace ddpm::DDPM_TARGET {

// Calls `function(Math<S>{})` for the kernel at `index`.
template <class Function>
inline void dispatch_kernel(int index, Function&& function) {
  signature::All::dispatch(index, [&](auto s) { function(Math<decltype(s)>{}); });
}

// Calls `function(features)`, as a compile-time constant, for the smallest of the kernel's sets that holds the
// launch's.
template <class Op, class Function>
inline void dispatch_features(const Launch& launch, Function&& function) {
  constexpr uint32_t kCommonFeatures = Op::kCommonFeatures & Op::kAll,
                     kMinimalFeatures = Op::kMinimalFeatures & kCommonFeatures;
  if (launch.features & ~kCommonFeatures)
    function(std::integral_constant<uint32_t, Op::kAll>{});
  else if (launch.features & ~kMinimalFeatures)
    function(std::integral_constant<uint32_t, kCommonFeatures>{});
  else
    function(std::integral_constant<uint32_t, kMinimalFeatures>{});
}

}  // namespace ddpm::DDPM_TARGET
