// The CPU backend's interface to Python and to `Call`.
#pragma once

#include <string>
#include <vector>

#include "../python/backend.h"
#include "../python/generator.h"

namespace ddpm::cpu {

py::capsule make_backend();

// Advances the generator by `count` normal values, and returns its previous state.
TwisterState reserve(Generator& generator, int64_t count, DType dtype);

// A quantile of |x| for each contiguous float32 sample, clamped to [low, high]. See select.h.
py::object select_abs_quantile(py::handle x, int64_t top, float weight, float low, float high);

std::vector<std::string> list_instruction_sets();  // supported by this CPU, fastest last
std::string get_instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace ddpm::cpu
