// Moves one range between a Volume and a buffer, a line for each thread at a time. Launched by src/volume/copy.rs.
#include <gpusluice/volume.cuh>

#include "kernel.cuh"

namespace gpusluice {
namespace detail {

struct VolumeCopy {
    Volume volume;
    u64 address;
    u8* buffer;
    u64 len;
};

// A host has too few threads to keep storage busy, so each asks for its next lines in advance.
constexpr u64 lines_ahead = GPUSLUICE_GPU ? 0 : 16;

template <bool writes>
GPUSLUICE_DEVICE void copy_range(const VolumeCopy& copy, Place place) {
    const u32 shift = copy.volume.state->line_shift;
    const u64 end = copy.address + copy.len, stride = place.grid_threads() << shift;
    u64 line = ((copy.address >> shift) + place.grid_thread()) << shift;
    for (u64 ahead = line + stride; line - (u64(lane()) << shift) < end; line += stride) {
        for (; !writes && ahead < least(end, line + lines_ahead * stride); ahead += stride) copy.volume.prefetch(ahead, 1);
        const u64 start = least(line < copy.address ? copy.address : line, end);
        const u64 len = piece_of(*copy.volume.state, start, end - start);
        u8* const buffer = copy.buffer + (start - copy.address);
        const Status status = writes ? copy.volume.warp_write_each(start, buffer, len) : copy.volume.warp_read_each(start, buffer, len);
        if (Team::warp().any(status != Status::Ok)) return;
    }
}
GPUSLUICE_KERNEL(gpusluice_volume_read, VolumeCopy, copy_range<false>)
GPUSLUICE_KERNEL(gpusluice_volume_write, VolumeCopy, copy_range<true>)

}  // namespace detail
}  // namespace gpusluice
