// Compiles only if csrc/python/generator.h mirrors the installed torch's own headers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include "python/generator.h"

#define ASSERT_SAME_FIELD(Ours, ours, Theirs, theirs)                     \
  static_assert(offsetof(ddpm::Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(ddpm::Ours::ours) == sizeof(static_cast<Theirs*>(nullptr)->theirs))

ASSERT_SAME_FIELD(Generator, mutex, c10::GeneratorImpl, mutex_);
ASSERT_SAME_FIELD(Generator, device_type, c10::GeneratorImpl, device_.type_);
ASSERT_SAME_FIELD(Generator, twister, at::CPUGeneratorImpl, engine_.data_);
ASSERT_SAME_FIELD(Generator, philox, at::CUDAGeneratorImpl, state_);
ASSERT_SAME_FIELD(TwisterState, left, at::mt19937_data_pod, left_);
ASSERT_SAME_FIELD(TwisterState, next, at::mt19937_data_pod, next_);
ASSERT_SAME_FIELD(TwisterState, words, at::mt19937_data_pod, state_);
ASSERT_SAME_FIELD(PhiloxState, seed, at::CUDAGeneratorState, seed_);
ASSERT_SAME_FIELD(PhiloxState, offset, at::CUDAGeneratorState, philox_offset_per_thread_);
static_assert(ddpm::Generator::kCuda == int(c10::DeviceType::CUDA));
