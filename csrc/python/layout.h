// Computes a launch's iteration layout: merges the operands' dimensions, and detects overlaps.
#pragma once

#include <algorithm>

#include "backend.h"

namespace ddpm {

class LayoutPlanner {
 public:
  explicit LayoutPlanner(Job& job) : job_(job), launch_(job.launch), like_(job.like) {}

  // All inputs come before the outputs. A `halved` tensor has twice the channels, and fills two slots.
  void add(const Tensor& tensor, bool is_output, int slot, bool halved) {
    if (operand_count_ == 0) launch_.common = tensor.dtype();
    if (tensor.dtype() != launch_.common) launch_.common = kNoDType;
    for (int half = 0; half <= halved; ++half, slot = kUpperHalf) {
      Operand& operand = (is_output ? launch_.out : launch_.in)[slot];
      operand.dtype = tensor.dtype();
      operand.data = tensor.start();
      if (half && tensor.data) operand.data += like_.shape[1] * tensor.strides[1] * get_element_size(operand.dtype);
      operand.sample_stride = tensor.strides[0];
      launch_.features |= is_output ? outputs(slot) : inputs(slot);
      strides_[operand_count_] = tensor.strides;
      operands_[operand_count_++] = &operand;
      if (!is_output) input_count_ = operand_count_;
    }
  }

  // False if the strides or an overlap require a copy.
  bool finish() {
    if (job_.count() == 0) return true;
    if (!merge_dimensions() || has_overlap()) return false;
    if (job_.signature().sums || launch_.features & kScalarsPerSample || !is_fully_contiguous()) return true;
    Timesteps& t = launch_.t;
    if (!(launch_.features & kRowPerFrame)) {
      if (!t.sample_stride) reshape_samples(1);
    } else if (t.frames * t.frame_length == launch_.length && t.sample_stride == t.frames * t.frame_stride) {
      reshape_samples(launch_.samples * t.frames);
      t = {t.data, t.frame_stride, 0, 1, 0};
      launch_.features &= ~kRowPerFrame;
    }
    return true;
  }

  // Replaces in-kernel noise with a tensor. A launch that draws is planned in index order, so contiguous noise matches.
  void replace_drawn(const Tensor& noise) {
    launch_.in[job_.signature().noise] = {
        noise.start(), launch_.length, {launch_.size[1] * launch_.size[2], launch_.size[2], 1}, noise.dtype(), true};
    if (noise.dtype() != launch_.common) launch_.common = kNoDType;
    launch_.drawn = kNoDType;
  }

 private:
  Job& job_;
  Launch& launch_;
  const Tensor& like_;
  const int64_t* strides_[2 * kSlots];
  Operand* operands_[2 * kSlots];
  int operand_count_ = 0, input_count_ = 0;

  // Orders dimensions by the first output's strides, or by index if noise or frames depend on the element index.
  bool merge_dimensions() {
    const int64_t* primary_strides = strides_[input_count_ < operand_count_ ? input_count_ : 0];
    const bool can_reorder = launch_.drawn == kNoDType && !(launch_.features & kRowPerFrame);
    int order[64], rank = 0;
    for (int d = like_.ndim - 1; d >= 1; --d) {  // innermost first
      if (like_.shape[d] == 1) continue;
      int position = rank++;
      for (; can_reorder && position && primary_strides[d] && primary_strides[d] < primary_strides[order[position - 1]];
           --position)
        order[position] = order[position - 1];
      order[position] = d;
    }
    std::fill_n(launch_.size, kDims, 1);
    int merged = kDims;
    for (int i = 0; i < rank; ++i) {
      bool can_merge = i > 0;
      for (int k = 0; can_merge && k < operand_count_; ++k)
        can_merge = strides_[k][order[i]] == operands_[k]->stride[merged] * launch_.size[merged];
      if (!can_merge && --merged < 0) return false;
      for (int k = 0; !can_merge && k < operand_count_; ++k) operands_[k]->stride[merged] = strides_[k][order[i]];
      launch_.size[merged] *= like_.shape[order[i]];
    }
    for (int k = 0; k < operand_count_; ++k) {
      Operand& operand = *operands_[k];
      operand.dense = true;
      for (int64_t d = kDims - 1, run = 1; d >= merged; run *= launch_.size[d--])
        operand.dense &= operand.stride[d] == run;
      if (launch_.samples == 1) operand.sample_stride = launch_.length;
    }
    return true;
  }

  // Whether every operand is contiguous across samples. If so, samples can be regrouped wherever the row changes.
  bool is_fully_contiguous() const {
    return std::all_of(operands_, operands_ + operand_count_,
                       [&](const Operand* o) { return o->dense && o->sample_stride == launch_.length; });
  }

  void reshape_samples(int64_t samples) {
    launch_.length = job_.count() / samples, launch_.samples = samples;
    launch_.size[0] = launch_.size[1] = 1, launch_.size[2] = launch_.length;
    for (int k = 0; k < operand_count_; ++k) operands_[k]->sample_stride = launch_.length, operands_[k]->stride[2] = 1;
  }

  const char* get_end_address(const Operand& operand) const {
    int64_t last = (launch_.samples - 1) * operand.sample_stride;
    for (int d = 0; d < kDims; ++d) last += (launch_.size[d] - 1) * operand.stride[d];
    return operand.data + (last + 1) * get_element_size(operand.dtype);
  }

  // An output may alias an input exactly. Any other intersection of their address ranges is an overlap.
  bool has_overlap() const {
    for (int o = input_count_; o < operand_count_; ++o)
      for (int i = 0; i < input_count_; ++i) {
        const Operand &a = *operands_[o], &b = *operands_[i];
        if (a.data >= get_end_address(b) || b.data >= get_end_address(a)) continue;
        if (a.data != b.data || a.dtype != b.dtype || a.sample_stride != b.sample_stride ||
            !std::equal(a.stride, a.stride + kDims, b.stride))
          return true;
      }
    return false;
  }
};

}  // namespace ddpm
