// NVMe's commands and completions, as crates/nvme/src/wire.rs reads and writes them.
#pragma once

#include "state.cuh"

namespace gpusluice {
namespace detail {

enum Opcode : u32 { FlushCommand = 0, WriteCommand = 1, ReadCommand = 2 };

constexpr u32 prp_page = 4096;
constexpr u32 prp_list_bytes = 128;

// A command, small enough to pass between lanes.
struct Order {
    u64 block;
    u32 namespace_id;
    u32 packed;

    GPUSLUICE_DEVICE static u32 pack(u32 opcode, u32 blocks, u32 id) { return opcode | blocks << 8 | id << 16; }
    GPUSLUICE_DEVICE u32 opcode() const { return packed & 255; }
    GPUSLUICE_DEVICE u32 blocks() const { return packed >> 8 & 255; }
    GPUSLUICE_DEVICE u32 id() const { return packed >> 16; }
};

// Sixteen of the command's 64 bytes.
GPUSLUICE_DEVICE Vector quarter_of(const State& state, const Order& order, u32 first_slot, u32 quarter) {
    if (quarter == 0) return {{order.opcode() | order.id() << 16, order.namespace_id, 0, 0}};
    if (order.opcode() == FlushCommand) return {};
    if (quarter == 3) return {{order.blocks() - 1, 0, 0, 0}};
    const u64 slot = first_slot + order.id(), data = state.staging_bus + (slot << state.line_shift);
    if (quarter == 1) return {{0, 0, u32(data), u32(data >> 32)}};
    const u32 bytes = order.blocks() << state.block_shift;
    const u64 rest = bytes <= prp_page ? 0 : bytes <= 2 * prp_page ? data + prp_page : state.lists_bus + slot * prp_list_bytes;
    return {{u32(rest), u32(rest >> 32), u32(order.block), u32(order.block >> 32)}};
}

// What a completion says, in a word that is never zero.
struct Answer {
    u32 bits;

    // A drive leaves the first word zero. The file server names there where the bytes came from.
    GPUSLUICE_DEVICE static Answer of(const Vector& entry) { return {entry.word[3] >> 17 | (entry.word[0] & 3) << 16 | 1u << 31}; }
    GPUSLUICE_DEVICE u32 status() const { return bits & 0x7fff; }
    GPUSLUICE_DEVICE u32 source() const { return bits >> 16 & 3; }
};

GPUSLUICE_DEVICE u32 id_of(const Vector& entry) { return entry.word[3] & 0xffff; }
GPUSLUICE_DEVICE u32 phase_of(const Vector& entry) { return entry.word[3] >> 16 & 1; }

}  // namespace detail
}  // namespace gpusluice
