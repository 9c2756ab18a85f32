// Selects the instruction set, and partitions a launch among threads.
#include "backend.h"

#include "pages.h"
#include "select.h"
#include "target.h"
#include "threads.h"

namespace ddpm::cpu {
namespace {

// Minimum elements per thread: a few microseconds of work.
constexpr int64_t kGrainSize = 32768, kNoiseGrainSize = 16384, kHeavyGrainSize = 6144;

struct InstructionSet {
  const char* name;
  const Target* target;
};

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> supported = {{"baseline", &baseline::target}};
#ifdef DDPM_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back({"avx2", &avx2::target});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
      supported.push_back({"avx512", &avx512::target});
  }
#endif
  return supported;
}

InstructionSet active_instruction_set = detect_instruction_sets().back();

// If a launch that draws noise has only dense channels-last operands, changes it to iterate in memory order and returns
// the channel count. Otherwise returns zero. Sums and per-frame rows depend on the iteration order, so they keep it.
int try_memory_order(Job& job) {
  constexpr int64_t kMinPixelCount = 64;
  Launch& launch = job.launch;
  const int64_t channels = launch.size[1], pixels = launch.size[2];
  if (!job.twister || job.signature().sums || launch.features & kRowPerFrame || launch.size[0] != 1 || channels == 1 ||
      channels > kMaxPlaneCount || pixels < kMinPixelCount || launch.length <= kTile / 2)  // one sample per tile
    return 0;
  const auto is_channels_last = [&](const Operand& o) {
    return !o.data || (o.stride[1] == 1 && o.stride[2] == channels);
  };
  if (!std::all_of(launch.in, launch.in + kSlots, is_channels_last) ||
      !std::all_of(launch.out, launch.out + kSlots, is_channels_last))
    return 0;
  launch.size[1] = 1, launch.size[2] = launch.length;
  for (int k = 0; k < kSlots; ++k)
    for (Operand* o : {&launch.in[k], &launch.out[k]}) o->stride[2] = 1, o->dense = true;
  return int(channels);
}

// The NoisePlanes of every partition of a launch. Each covers at most one sample, and at most its partition.
class PlaneScratch {
 public:
  PlaneScratch(const Job& job, int channels, int partition_count) : channels_(channels) {
    if (!channels) return;
    // Partition boundaries move by less than a tile, and the last partition takes the remainder of the division.
    const int64_t elements = std::min(job.launch.length, job.count() / partition_count + partition_count + kTile);
    pitch_ = (((elements / channels + 2 + 2 * kPlaneMargin) / 32 + 1) | 1) * 32;  // an odd multiple spreads cache sets
    partition_bytes_ = pitch_ * channels * get_element_size(job.launch.drawn);
    memory_.reset(new char[partition_bytes_ * partition_count]);
  }

  NoisePlanes get_planes(int partition) const {
    return {memory_.get() + partition * partition_bytes_, pitch_, channels_};
  }

 private:
  int channels_;
  int64_t pitch_ = 0, partition_bytes_ = 0;
  std::unique_ptr<char[]> memory_;
};

class CpuBackend : public Backend {
 public:
  void prepare_allocation(int64_t bytes) override { raise_trim_threshold(bytes); }

  void launch(Job& job) override {
    const Launch& launch = job.launch;
    require(job.like.device_type == Tensor::kCpu && (job.twister || launch.drawn == kNoDType),
            "the CPU backend needs CPU tensors and a CPU generator");
    // Tiles depend only on the shape and are added in order, so a sum is independent of the thread count.
    const int64_t tiles = (launch.length + kTile - 1) / kTile;
    const bool has_partials = job.signature().sums && tiles != 1;
    std::vector<double> partials(has_partials ? kSums * launch.samples * tiles : 0);
    if (job.count()) run(job, has_partials ? partials.data() : nullptr);
    for (int k = 0; has_partials && k < kSums; ++k)
      for (int64_t sample = 0; launch.sums[k] && sample < launch.samples; ++sample) {
        double total = 0;
        for (int64_t tile = 0; tile < tiles; ++tile) total += partials[kSums * (sample * tiles + tile) + k];
        launch.sums[k][sample] = float(total);
      }
  }

 private:
  // Holds the generator's mutex for the whole launch, as torch.randn does.
  static void run(Job& job, double* partials) {
    const ThreadTeam team(job.count(), !job.signature().light ? kHeavyGrainSize
                                       : job.twister          ? kNoiseGrainSize
                                                              : kGrainSize);
    const Target& target = *active_instruction_set.target;
    const PlaneScratch scratch(job, try_memory_order(job), team.partition_count);
    prefer_huge_pages(job.launch);
    const GeneratorLock lock(job.twister_mutex, job.count() >= 2 * kGrainSize);
    TwisterState state_copy;
    const TwisterState* initial_state =
        job.twister && team.partition_count > 1 ? &(state_copy = *job.twister) : job.twister;
    team.run([&](int partition) {
      target.run(
          job.kernel, job.launch,
          {partition, team.partition_count, initial_state, job.twister, partials, scratch.get_planes(partition)});
    });
  }
};

}  // namespace

py::capsule make_backend() { return Backend::wrap(std::make_unique<CpuBackend>()); }

TwisterState reserve(Generator& generator, int64_t count, DType dtype) {
  const Target& target = *active_instruction_set.target;
  const GeneratorLock lock(&generator.mutex, count >= 32 * kGrainSize);
  const TwisterState initial_state = generator.twister;
  target.skip(generator.twister, count, dtype);
  return initial_state;
}

py::object select_abs_quantile(py::handle x_object, int64_t top, float weight, float low, float high) {
  const Tensor x = view(x_object);
  require(x.device_type == Tensor::kCpu && x.dtype() == kFloat32 && x.ndim > 0 && x.is_contiguous() && 0 < top &&
              top <= x.count(1),
          "x must be a contiguous float32 batch, with 0 < top <= sample length");
  const int64_t samples = x.shape[0], length = x.count(1), capacity = get_selection_capacity(length, top);
  const py::object result = allocate_floats(x_object, kFloat32, samples);
  const float* values = reinterpret_cast<const float*>(x.start());
  float* quantiles = reinterpret_cast<float*>(view(result).start());
  const ThreadTeam team(x.count(), std::max(kNoiseGrainSize, length));
  std::vector<int32_t> candidates(team.partition_count * capacity);
  const GeneratorLock without_gil(nullptr, x.count() >= 2 * kGrainSize);
  team.run([&](int partition) {
    for (int64_t s = samples * partition / team.partition_count; s < samples * (partition + 1) / team.partition_count;
         ++s) {
      const float quantile =
          select_magnitude(values + s * length, length, top, weight, candidates.data() + partition * capacity);
      quantiles[s] = std::isnan(quantile) ? quantile : std::min(std::max(quantile, low), high);
    }
  });
  return result;
}

std::vector<std::string> list_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& instruction_set : detect_instruction_sets()) names.push_back(instruction_set.name);
  return names;
}

std::string get_instruction_set() { return active_instruction_set.name; }

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& instruction_set : detect_instruction_sets())
    if (name == instruction_set.name) return void(active_instruction_set = instruction_set);
  throw py::value_error("instruction set '" + name + "' is not supported by this CPU");
}

}  // namespace ddpm::cpu
