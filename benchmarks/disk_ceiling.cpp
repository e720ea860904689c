// disk_ceiling read|write|scatter PATH BYTES BLOCK DEPTH: prints the seconds that io_uring with O_DIRECT takes.
// `scatter` reads BYTES in all, each block from a random place.
// It shares no code with gpusluice, so that a fault of ours cannot lower the ceiling too.

#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

static void require(bool holds, const char* what) {
    if (holds) return;
    std::perror(what);
    std::exit(1);
}

static char* map(size_t bytes, int flags, int fd, off_t offset) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, offset);
    require(memory != MAP_FAILED, "mmap");
    return static_cast<char*>(memory);
}

int main(int count, char** words) {
    if (count != 6) return std::fputs("usage: disk_ceiling read|write|scatter PATH BYTES BLOCK DEPTH\n", stderr), 2;
    const bool writing = !std::strcmp(words[1], "write");
    const bool scattering = !std::strcmp(words[1], "scatter");
    const uint64_t size = std::atoll(words[3]), block = std::atoll(words[4]), depth = std::atoll(words[5]);

    char* memory = map(block * depth, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, block * depth, MADV_HUGEPAGE);
    std::generate_n(reinterpret_cast<uint64_t*>(memory), block * depth / 8, std::mt19937_64());

    io_uring_params layout{};
    const int ring = syscall(SYS_io_uring_setup, depth, &layout);
    require(ring >= 0, "io_uring_setup");
    char* sq = map(layout.sq_off.array + layout.sq_entries * 4, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    char* cq = map(layout.cq_off.cqes + layout.cq_entries * sizeof(io_uring_cqe), MAP_SHARED, ring, IORING_OFF_CQ_RING);
    auto* commands = reinterpret_cast<io_uring_sqe*>(
        map(layout.sq_entries * sizeof(io_uring_sqe), MAP_SHARED, ring, IORING_OFF_SQES));
    auto* completions = reinterpret_cast<io_uring_cqe*>(cq + layout.cq_off.cqes);
    auto word = [](char* base, unsigned offset) { return reinterpret_cast<unsigned*>(base + offset); };

    const auto start = std::chrono::steady_clock::now();
    const int file = open(words[2], O_DIRECT | (writing ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY), 0644);
    require(file >= 0, words[2]);
    // Writes that lengthen a file are served one at a time.
    if (writing && fallocate(file, 0, 0, size) != 0) require(ftruncate(file, size) == 0, "ftruncate");

    const uint64_t places = lseek(file, 0, SEEK_END) / block;
    std::mt19937_64 random(std::random_device{}());
    std::vector<uint64_t> idle;
    for (uint64_t slot = 0; slot < depth; slot++) idle.push_back(slot);
    unsigned tail = 0, head = 0;
    uint64_t asked = 0, moved = 0;
    while (asked < size || idle.size() < depth) {
        unsigned fresh = 0;
        for (; asked < size && !idle.empty(); idle.pop_back(), fresh++, tail++) {
            const unsigned index = tail & (layout.sq_entries - 1);
            io_uring_sqe& command = commands[index] = {};
            command.opcode = writing ? IORING_OP_WRITE : IORING_OP_READ;
            command.fd = file;
            command.off = scattering ? random() % places * block : asked;
            command.addr = reinterpret_cast<uint64_t>(memory + idle.back() * block);
            command.len = std::min(block, size - asked);
            command.user_data = idle.back();
            word(sq, layout.sq_off.array)[index] = index;
            asked += command.len;
        }
        __atomic_store_n(word(sq, layout.sq_off.tail), tail, __ATOMIC_RELEASE);
        require(syscall(SYS_io_uring_enter, ring, fresh, 1, IORING_ENTER_GETEVENTS, 0, 0) == fresh, "io_uring_enter");
        for (; head != __atomic_load_n(word(cq, layout.cq_off.tail), __ATOMIC_ACQUIRE); head++) {
            const io_uring_cqe& completion = completions[head & (layout.cq_entries - 1)];
            errno = -completion.res;
            require(completion.res >= 0, words[1]);
            moved += completion.res;
            idle.push_back(completion.user_data);
        }
        __atomic_store_n(word(cq, layout.cq_off.head), head, __ATOMIC_RELEASE);
    }
    errno = EIO;
    require(moved == size, "a short transfer");
    if (writing) require(fdatasync(file) == 0, "fdatasync");
    std::printf("%.9f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}
