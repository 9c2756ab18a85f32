// One part of the elementwise kernels. CMakeLists.txt compiles this file once for each DDPM_PART.
#include <tuple>

#include "grid.cuh"

namespace ddpm::gpu {

template <int Kernel, class... S>
static void start_if_in_part(DeviceGrid& grid, const KernelLaunch& kernel_launch, SignatureList<S...> all) {
  if constexpr (Kernel < int(sizeof...(S))) {
    using Op = Math<std::tuple_element_t<Kernel, std::tuple<S...>>>;
    if (kernel_launch.kernel == Kernel) return BodyDispatcher<Op, DeviceGrid>(grid, kernel_launch).start();
    start_if_in_part<Kernel + DDPM_PARTS>(grid, kernel_launch, all);
  }
}

template <int Part>
void start_part(DeviceGrid& grid, const KernelLaunch& kernel_launch) {
  start_if_in_part<Part>(grid, kernel_launch, signature::All{});
}
template void start_part<DDPM_PART>(DeviceGrid&, const KernelLaunch&);

}  // namespace ddpm::gpu
