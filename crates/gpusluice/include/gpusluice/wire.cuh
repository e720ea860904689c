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
    u32 buffer = first_slot + order.id();
    if (state.first_line != 0 && state.slots[buffer].way != nowhere) buffer = state.first_line + state.slots[buffer].way;
    const u64 slot = buffer, data = state.staging_bus + (slot << state.line_shift);
    if (quarter == 1) return {{0, 0, u32(data), u32(data >> 32)}};
    const u32 bytes = order.blocks() << state.block_shift;
    const u64 rest = bytes <= prp_page ? 0 : bytes <= 2 * prp_page ? data + prp_page : state.lists_bus + slot * prp_list_bytes;
    return {{u32(rest), u32(rest >> 32), u32(order.block), u32(order.block >> 32)}};
}

// What a completion says, in a word that is never zero.
struct Answer {
    u32 bits;

    GPUSLUICE_DEVICE u32 status() const { return bits & 0x7fff; }
    GPUSLUICE_DEVICE u32 source() const { return bits >> 16 & 3; }
};

// The second half of a completion, which is all that is read.
struct Completion {
    u32 head_and_queue, id_and_status;

    GPUSLUICE_DEVICE static Completion at(const Vector* entry) {
        const u64 bits = load_acquire_system(reinterpret_cast<const u64*>(entry) + 1);
        return {u32(bits), u32(bits >> 32)};
    }
    GPUSLUICE_DEVICE u32 id() const { return id_and_status & 0xffff; }
    GPUSLUICE_DEVICE u32 phase() const { return id_and_status >> 16 & 1; }
    // No queue is deep enough to set the head's top two bits. Our server names there where the bytes came from.
    GPUSLUICE_DEVICE Answer answer() const { return {id_and_status >> 17 | (head_and_queue >> 14 & 3) << 16 | 1u << 31}; }
};

}  // namespace detail
}  // namespace gpusluice
