// Noise for channels-last operands.
//
// torch.randn's stream is in index order, so iterating in that order makes every operand strided. Instead, a
// channels-last launch iterates in memory order and transposes only the noise.
#pragma once

#include "twister.h"

namespace ddpm::DDPM_TARGET {

// out[pixel][channel] = planes[channel][pixel]. The compiler vectorizes this for a constant channel count.
template <int Channels, class T>
void interleave_planes(const T* __restrict planes, int64_t pitch, int pixels, T* __restrict out) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    DDPM_UNROLL
    for (int channel = 0; channel < Channels; ++channel)
      out[pixel * Channels + channel] = planes[channel * pitch + pixel];
  }
}

template <class T>
void interleave_planes(const T* planes, int64_t pitch, int channels, int pixels, T* out) {
  switch (channels) {
    case 3:
      return interleave_planes<3>(planes, pitch, pixels, out);
    case 4:
      return interleave_planes<4>(planes, pitch, pixels, out);
    case 8:
      return interleave_planes<8>(planes, pitch, pixels, out);
    case 16:
      return interleave_planes<16>(planes, pitch, pixels, out);
  }
  for (int channel = 0; channel < channels; ++channel)
    for (int64_t pixel = 0; pixel < pixels; ++pixel) out[pixel * channels + channel] = planes[channel * pitch + pixel];
}

// One partition's noise in memory order. For each sample, it generates the partition's pixels of every channel into
// `NoisePlanes`, and then interleaves them one tile at a time.
class ChannelsLastNoise {
 public:
  // The partition ends before element `end` of the launch.
  ChannelsLastNoise(NoiseStream& noise, const NoisePlanes& planes, int64_t length, int64_t end)
      : noise_(noise), planes_(planes), length_(length), end_(end) {}

  // Elements [offset, offset + count) of `sample`. Returns a pointer into `buffer`, which has kNoiseBufferSize
  // elements.
  template <class T>
  T* generate_normals(int64_t sample, int64_t offset, int count, T* buffer) {
    const int channels = planes_.channels, lead = int(offset % channels);
    T* const planes = static_cast<T*>(planes_.data) + kPlaneMargin;
    if (sample != sample_) sample_ = sample, first_pixel_ = offset / channels, fill_planes(planes);
    interleave_planes(planes + (offset / channels - first_pixel_), planes_.pitch, channels,
                      (lead + count + channels - 1) / channels, buffer);
    return buffer + lead;
  }

 private:
  NoiseStream& noise_;
  const NoisePlanes planes_;
  const int64_t length_, end_;
  int64_t sample_ = -1, first_pixel_ = 0;

  template <class T>
  __attribute__((noinline)) void fill_planes(T* planes) {
    const int channels = planes_.channels;
    const int64_t end_pixel = (min_of(length_, end_ - sample_ * length_) + channels - 1) / channels;
    for (int channel = 0; channel < channels; ++channel) {
      const int64_t first = sample_ * length_ + channel * (length_ / channels) + first_pixel_,
                    end = first + end_pixel - first_pixel_;
      // Only the first chunk starts inside a group of 16, and the start of that group is written to the margin.
      for (int64_t index = first; index < end;) {
        const int lead = int(index % 16), count = int(min_of<int64_t>(kTile - lead, end - index));
        noise_.generate_normals(index, count, planes + channel * planes_.pitch + (index - first) - lead, [](int) {});
        index += count;
      }
    }
  }
};

}  // namespace ddpm::DDPM_TARGET
