// The CPU loops, compiled once per instruction set with DDPM_TARGET as the namespace.
//
// A launch is divided into tiles: a slice of one long sample, or several short samples. A dense operand of the loop's
// element type is accessed directly. Any other is staged through a tile-sized buffer.
#include <initializer_list>
#include <type_traits>

#include "channels_last.h"
// Must follow simd.h, which defines the lane type.
#include "../math/kernels.h"

namespace ddpm::DDPM_TARGET {
namespace {

struct Tile {
  int64_t sample, offset;
  int samples, length;
  int count() const { return samples * length; }
};

struct Tiling {
  int64_t samples, length, tiles_per_sample, samples_per_tile, tiles;

  explicit Tiling(const Launch& launch) : samples(launch.samples), length(launch.length) {
    tiles_per_sample = (length + kTile - 1) / kTile;
    samples_per_tile = tiles_per_sample > 1 ? 1 : kTile / length;
    tiles = (samples + samples_per_tile - 1) / samples_per_tile * tiles_per_sample;
  }
  // The tile that contains the first element of a partition. Partitions have equal element counts.
  int64_t get_first_tile(int partition, int partition_count) const {
    if (partition == partition_count) return tiles;
    const int64_t element = samples * length / partition_count * partition;
    return element / length / samples_per_tile * tiles_per_sample + element % length / kTile;
  }
  Tile operator[](int64_t index) const {
    const int64_t sample = index / tiles_per_sample * samples_per_tile, offset = index % tiles_per_sample * kTile;
    return {sample, offset, int(min_of(samples_per_tile, samples - sample)),
            int(min_of<int64_t>(kTile, length - offset))};
  }
};

template <class From, class To>
void convert(const From* from, To* to, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

// Requires bytes >= sizeof(F). The last vector overlaps the previous one, so there is no scalar tail.
DDPM_INLINE void copy_contiguous(const void* from, void* to, size_t bytes) {
  for (size_t i = 0; i < bytes; i += sizeof(F)) {
    const size_t offset = min_of(i, bytes - sizeof(F));
    write(static_cast<char*>(to) + offset, read<F>(static_cast<const char*>(from) + offset));
  }
}

// Copies a tile between an operand of any strides and a dense buffer of the same element type.
template <bool Gather, class T>
void copy_strided(const Launch& launch, const Operand& operand, const Tile& tile, T* buffer) {
  const int64_t *size = launch.size, stride = operand.stride[2];
  for (int s = 0; s < tile.samples; ++s) {
    T* sample = reinterpret_cast<T*>(operand.data) + (tile.sample + s) * operand.sample_stride;
    int64_t outer = 0, middle = 0, inner = 0;
    if (tile.offset)
      inner = tile.offset % size[2], middle = tile.offset / size[2] % size[1], outer = tile.offset / size[2] / size[1];
    for (int remaining = tile.length; remaining > 0; inner = 0) {
      T* memory = sample + outer * operand.stride[0] + middle * operand.stride[1] + inner * stride;
      const int run = int(min_of<int64_t>(remaining, size[2] - inner));
      if (Gather && stride == 0) {
        const T value = *memory;
        for (int i = 0; i < run; ++i) buffer[i] = value;
      } else if (stride == 1 && run * sizeof(T) >= sizeof(F)) {
        Gather ? copy_contiguous(memory, buffer, run * sizeof(T)) : copy_contiguous(buffer, memory, run * sizeof(T));
      } else {
        for (int i = 0; i < run; ++i)
          (Gather ? buffer[i] : memory[i * stride]) = Gather ? memory[i * stride] : buffer[i];
      }
      buffer += run, remaining -= run;
      if (++middle == size[1]) middle = 0, ++outer;
    }
  }
}

// `copy_strided` with conversion to or from the loop's element type, which is the operand's own or float.
template <bool Gather, class T>
void stage_operand(const Launch& launch, const Operand& operand, const Tile& tile, T* buffer) {
  if constexpr (!std::is_same_v<T, float>)
    copy_strided<Gather>(launch, operand, tile, buffer);
  else if (operand.dtype == kFloat32)
    copy_strided<Gather>(launch, operand, tile, buffer);
  else
    dispatch_dtype(operand.dtype, [&](auto element) {
      using Stored = decltype(element);
      const auto transfer = [](Stored* stored, float* wide, int count) {
        Gather ? convert(stored, wide, count) : convert(wide, stored, count);
      };
      if (operand.dense) {
        Stored* memory = reinterpret_cast<Stored*>(operand.data) + tile.sample * operand.sample_stride + tile.offset;
        if (operand.sample_stride == tile.length) return transfer(memory, buffer, tile.count());
        for (int s = 0; s < tile.samples; ++s)
          transfer(memory + s * operand.sample_stride, buffer + s * tile.length, tile.length);
        return;
      }
      Stored stored[kTile];
      if (Gather) copy_strided<true>(launch, operand, tile, stored);
      transfer(stored, buffer, tile.count());
      if (!Gather) copy_strided<false>(launch, operand, tile, stored);
    });
}

// The addresses of a tile's operands: inputs, then outputs.
template <class T>
struct OperandPointers {
  T* data[2 * kSlots];
  int64_t sample_stride[2 * kSlots];
  int64_t line, gap[2 * kSlots];  // unless `line` is zero, a gap follows each line of that many elements

  DDPM_INLINE T* locate(int slot, int sample, int start, int lines) const {
    return data[slot] + sample * sample_stride[slot] + start + lines * gap[slot];
  }
};

// Runs `apply(i, lanes, elements)` over `length` elements from `start`, after `lines` gaps, in sample `s` of a tile.
template <class Op, class T, class Function>
DDPM_INLINE void for_each_vector(uint32_t features, const OperandPointers<T>& pointers, int s, int start, int lines,
                                 int length, Function apply) {
  T* data[2 * kSlots];
  DDPM_UNROLL
  for (int k = 0; k < 2 * kSlots; ++k) data[k] = pointers.locate(k, s, start, lines);
  const auto group = [&](int i, int lanes) __attribute__((always_inline)) {
    Elements e{};
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k)
      if (features & inputs(k)) e.in[k] = load(data[k] + i, lanes);
    apply(i, lanes, e);
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k)
      if (features & outputs(k)) store(data[kSlots + k] + i, e.out[k], lanes);
  };
  int i = 0;
  for (; i + kLanes <= length; i += kLanes) group(i, kLanes);
  if (i < length) group(i, length & (kLanes - 1));
}

constexpr int kUnrolledVectors = 4;
using UnrolledLanes = LaneGroup<kUnrolledVectors>;

// Like `ElementsOf<UnrolledLanes>`, but an input is loaded where it is used: all of them wouldn't fit in registers.
template <class T>
struct UnrolledElements {
  struct Inputs {
    T* const* data;
    int offset;
    DDPM_INLINE UnrolledLanes operator[](int slot) const {
      return UnrolledLanes::generate(
          [&](int v) __attribute__((always_inline)) { return load(data[slot] + offset + v * kLanes); });
    }
  } in;
  UnrolledLanes out[kSlots];
};

// For a kernel with kAnyLanes, whose branches are then taken once per kUnrolledVectors. Returns the number of elements
// that it has processed, which leaves the tail to `for_each_vector`.
template <class Op, class T>
DDPM_INLINE int apply_unrolled(const typename Op::Context& context, const OperandPointers<T>& pointers, int s,
                               int start, int lines, int length) {
  T* data[2 * kSlots];
  DDPM_UNROLL
  for (int k = 0; k < 2 * kSlots; ++k) data[k] = pointers.locate(k, s, start, lines);
  int i = 0;
  for (; i + kUnrolledVectors * kLanes <= length; i += kUnrolledVectors * kLanes) {
    UnrolledElements<T> e{{data, i}, {}};
    Op::apply(context, e);
    DDPM_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      if (!context.has_output(k)) continue;
      DDPM_UNROLL
      for (int v = 0; v < kUnrolledVectors; ++v) store(data[kSlots + k] + i + v * kLanes, e.out[k].values[v]);
    }
  }
  return i;
}

template <class Op, class T, uint32_t Allowed>
void compute(const Launch& launch, const Tile& tile, const OperandPointers<T>& pointers, double* partial) {
  const uint32_t features = get_features<Op, Allowed>(launch);
  // A sample is processed in runs that end at each frame or padded line. Only the Op::kAll variant supports runs.
  const bool has_frames = features & kRowPerFrame;
  const int64_t period = has_frames ? launch.t.frame_length : Allowed == Op::kAll ? pointers.line : 0;
  const int64_t first_frame = has_frames ? tile.offset / period % launch.t.frames : 0;
  const int length = tile.length,
            first_run = period ? int(min_of<int64_t>(length, period - tile.offset % period)) : length;
  for (int s = 0; s < tile.samples; ++s) {
    F sums[kSums] = {};
    int64_t frame = first_frame;
    for (int start = 0, runs = 0, run = first_run;; ++runs, run = int(min_of<int64_t>(length - start, period))) {
      typename Op::Context context;
      // The timesteps were validated, so `load` fails only if another thread has since modified them.
      if (load<Op>(context, launch, features, tile.sample + s, frame)) {
        int done = 0;
        if constexpr (Op::kAnyLanes) done = apply_unrolled<Op>(context, pointers, s, start, runs, run);
        for_each_vector<Op>(features, pointers, s, start + done, runs, run - done,
                            [&](int, int lanes, Elements& e) __attribute__((always_inline)) {
                              Op::apply(context, e);
                              DDPM_UNROLL
                              for (int k = 0; k < Op::kSumCount; ++k)
                                sums[k] += lanes == kLanes ? e.terms[k] : get_lane_indices() < lanes ? e.terms[k] : F{};
                            });
      }
      if (!period || (start += run) == length) break;
      if (has_frames && ++frame == launch.t.frames) frame = 0;
    }
    DDPM_UNROLL
    for (int k = 0; k < Op::kSumCount; ++k) {
      if (partial)
        partial[k] = sum_lanes(sums[k]);
      else if (launch.sums[k])
        launch.sums[k][tile.sample + s] = sum_lanes(sums[k]);
    }
  }
}

constexpr int kMaxShortLength = 8, kShortBlockSize = 256;

// For contiguous samples of up to kMaxShortLength elements. Each row is expanded to one copy per element, so that a
// block of samples is processed as one. The expanded block fits in L1.
template <class Op, class T, uint32_t Allowed>
void compute_short(const Launch& launch, const Tile& tile, const OperandPointers<T>& pointers, double*) {
  typedef float Run __attribute__((vector_size(4 * kMaxShortLength)));
  constexpr uint32_t kColumns = Op::get_used_columns(Allowed);
  constexpr int kWidth = sizeof(Row) / sizeof(float);
  alignas(64) float expanded[kWidth][kShortBlockSize + 16], terms[kShortBlockSize + 16];
  const uint32_t features = get_features<Op, Allowed & ~(kRowPerSample | kScalarsPerSample)>(launch);
  typename Op::Context context;
  load<Op>(context, launch, features, 0, 0);
  const Table table = launch.table;
  const Timesteps t = launch.t;
  // The timesteps were validated. The clamp keeps the index in bounds if another thread has since modified them.
  const auto get_row = [&](int s) {
    return !t.data ? launch.row
                   : table.rows + kWidth * min_of<uint64_t>(uint64_t(t.at<int64_t>(tile.sample + s, 0)) - table.first,
                                                            table.count - 1);
  };
  const int length = tile.length, block = kShortBlockSize / length;
#if defined(__AVX512F__)
  // With length >= 4, a vector spans at most four rows, and one shuffle of them gives a column.
  if constexpr (kColumns != 0 && kColumns < 1 << 8 && Op::kSumCount == 0) {
    if (length >= 4) {
      const float* rows[kTile / 4 + 3];
      for (int s = 0; s < tile.samples + 3; ++s) rows[s] = get_row(min_of(s, tile.samples - 1));
      I row_offsets[kMaxShortLength];  // indexed by the vector's offset within its first sample
      for (int phase = 0; phase < length; ++phase)
        row_offsets[phase] =
            8 * __builtin_convertvector(to_float(2 * (get_lane_indices() + phase) + 1) * (0.5f / length), I);
      const int samples_per_vector = kLanes / length, remainder = kLanes % length;
      int s = 0, phase = 0;
      return for_each_vector<Op>(
          features, pointers, 0, 0, 0, tile.count(), [&](int, int, Elements& e) __attribute__((always_inline)) {
            const auto load_row_pair = [&](int i) {
              return _mm512_maskz_insertf32x8(0xffff, read<F>(rows[i]), read<__m256>(rows[i + 1]), 1);
            };
            const F first = load_row_pair(s), second = load_row_pair(s + 2);
            F columns[kWidth] = {};
            DDPM_UNROLL
            for (int c = 0; c < 8; ++c)
              columns[c] = _mm512_permutex2var_ps(first, __m512i(row_offsets[phase] + c), second);
            Op::apply_row(context, read<RowOf<F>>(columns), e);
            s += samples_per_vector, phase += remainder;
            if (phase >= length) ++s, phase -= length;
          });
    }
  }
#endif
  for (int first = 0; first < tile.samples; first += block) {
    const int samples = min_of(block, tile.samples - first);
    for (int s = 0; kColumns && s < samples; ++s) {
      const float* row = get_row(first + s);
      DDPM_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        if (!(kColumns >> c & 1)) continue;
        const Run run = row[c] - Run{};  // the next sample overwrites the excess
        std::memcpy(expanded[c] + s * length, &run, sizeof run);
      }
    }
    for_each_vector<Op>(features, pointers, first, 0, 0, samples * length,
                        [&](int i, int lanes, Elements& e) __attribute__((always_inline)) {
                          if constexpr (kColumns != 0) {
                            F columns[kWidth];
                            DDPM_UNROLL
                            for (int c = 0; c < kWidth; ++c)
                              columns[c] = kColumns >> c & 1 ? load(expanded[c] + i, lanes) : F{};
                            Op::apply_row(context, read<RowOf<F>>(columns), e);
                          } else {
                            Op::apply(context, e);
                          }
                          if constexpr (Op::kSumCount > 0) store(terms + i, e.terms[0]);
                        });
    for (int s = 0; Op::kSumCount && launch.sums[0] && s < samples; ++s) {
      float total = terms[s * length];
      DDPM_UNROLL
      for (int i = 1; i < kMaxShortLength; ++i)
        if (i < length) total += terms[s * length + i];
      launch.sums[0][tile.sample + first + s] = total;
    }
  }
}

template <class Op, uint32_t Allowed>
constexpr bool kHasShortVariant =
    Op::kRowWidth ? Op::get_used_columns(Allowed) && Allowed != Op::kAll : Op::kSumCount == 1;

bool has_short_samples(const Launch& launch) {
  if (launch.length > kMaxShortLength || launch.features & (kRowInterpolated | kScalarsPerSample)) return false;
  for (int k = 0; k < kSlots; ++k)
    for (const Operand* o : {&launch.in[k], &launch.out[k]})
      if (o->data && o->dense && o->sample_stride != launch.length) return false;
  return true;
}

// Padded lines are also accessed directly, if they are long enough to amortize one loop per line.
bool has_padded_lines(const Launch& launch, const Operand& o) {
  return o.data && !o.dense && o.stride[2] == 1 && launch.size[0] == 1 && launch.size[2] >= 3 * kLanes &&
         !(launch.features & kRowPerFrame);
}

template <class T>
using Compute = void (*)(const Launch&, const Tile&, const OperandPointers<T>&, double*);

template <class T>
void run_partition(Compute<T> compute, int noise_slot, const Launch& launch, const Partition& partition) {
  const Tiling tiling(launch);
  const int64_t begin = tiling.get_first_tile(partition.index, partition.count),
                end = tiling.get_first_tile(partition.index + 1, partition.count);
  if (begin == end) return;
  NoiseStream noise(partition.initial_state, launch.samples * launch.length, launch.drawn);
  const Tile last = tiling[end - 1];
  ChannelsLastNoise channels_last_noise(noise, partition.planes, launch.length,
                                        last.sample * launch.length + last.offset + last.count());
  alignas(64) T buffers[2 * kSlots][kNoiseBufferSize];
  const auto operand = [&](int k) -> const Operand& { return k < kSlots ? launch.in[k] : launch.out[k - kSlots]; };
  const int64_t line = launch.size[2];
  OperandPointers<T> pointers{};
  uint32_t direct_slots = 0, staged_slots = 0;
  for (int k = 0; k < 2 * kSlots; ++k) {
    const Operand& o = operand(k);
    if (!o.data) continue;
    const bool padded_lines = has_padded_lines(launch, o),
               usable = (o.dense || padded_lines) && get_element_size(o.dtype) == sizeof(T);
    (usable ? direct_slots : staged_slots) |= 1u << k;
    if (usable && padded_lines) pointers.line = line, pointers.gap[k] = o.stride[1] - line;
  }
  const auto for_each_slot = [](uint32_t slots, auto function) {
    for (; slots; slots &= slots - 1) function(__builtin_ctz(slots));
  };

  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    const int64_t lines = pointers.line ? tile.offset / line : 0;
    for_each_slot(direct_slots, [&](int k) {
      pointers.data[k] = reinterpret_cast<T*>(operand(k).data) + tile.sample * operand(k).sample_stride + tile.offset +
                         lines * pointers.gap[k];
      pointers.sample_stride[k] = operand(k).sample_stride;
    });
    for_each_slot(staged_slots, [&](int k) {
      pointers.data[k] = buffers[k], pointers.sample_stride[k] = tile.length;
      if (k < kSlots) stage_operand<true>(launch, operand(k), tile, buffers[k]);
    });
    if (partition.initial_state) {
      const int64_t first = tile.sample * launch.length + tile.offset;
      const auto prefetch = [&, slots = direct_slots](int i) {
        for_each_slot(slots, [&](int k) {
          for (size_t byte = 0; byte < 32 * sizeof(T); byte += 64)
            __builtin_prefetch(
                reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(pointers.data[k]) + i * sizeof(T) + byte), 0, 2);
        });
      };
      dispatch_dtype(launch.drawn, [&](auto element) {  // noise is rounded to its own dtype first
        using Drawn = decltype(element);
        const auto generate = [&](auto* buffer) {
          return partition.planes.data
                     ? channels_last_noise.generate_normals(tile.sample, tile.offset, tile.length, buffer)
                     : noise.generate_normals(first, tile.count(), buffer, prefetch);
        };
        if constexpr (std::is_same_v<Drawn, T>) {
          pointers.data[noise_slot] = generate(buffers[noise_slot]);
        } else if constexpr (std::is_same_v<T, float>) {
          Drawn buffer[kNoiseBufferSize];
          convert(generate(buffer), pointers.data[noise_slot] = buffers[noise_slot], tile.count());
        }
      });
      pointers.sample_stride[noise_slot] = tile.length;
    }
    compute(launch, tile, pointers, partition.partials ? partition.partials + kSums * index : nullptr);
    for_each_slot(staged_slots >> kSlots << kSlots,
                  [&](int k) { stage_operand<false>(launch, operand(k), tile, buffers[k]); });
  }
  if (partition.initial_state && end == tiling.tiles) noise.finish(*partition.final_state);
}

void run(int kernel, const Launch& launch, const Partition& partition) {
  dispatch_dtype(partition.initial_state && launch.drawn != launch.common ? kFloat32 : launch.common,
                 [&](auto element) {
                   using T = decltype(element);
                   Compute<T> compute_tile = nullptr;
                   dispatch_kernel(kernel, [&](auto op) {
                     using Op = decltype(op);
                     dispatch_features<Op>(launch, [&](auto allowed) {
                       compute_tile = compute<Op, T, allowed()>;
                       if constexpr (kHasShortVariant<Op, allowed()>)
                         if (has_short_samples(launch)) compute_tile = compute_short<Op, T, allowed()>;
                     });
                     for (int k = 0; launch.size[1] > 1 && k < kSlots; ++k)
                       if (has_padded_lines(launch, launch.in[k]) || has_padded_lines(launch, launch.out[k]))
                         compute_tile = compute<Op, T, Op::kAll>;
                   });
                   run_partition<T>(compute_tile, signature::All::kAll[kernel].noise, launch, partition);
                 });
}

}  // namespace

extern const Target target = {run, skip};

}  // namespace ddpm::DDPM_TARGET
