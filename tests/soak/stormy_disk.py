"""stormy_disk.py BACKING MOUNT: a FUSE file system over a flat folder, whose calls fail, stall and fall short.

It speaks the kernel's protocol itself, so that a test machine needs no libfuse. Run it in a mount namespace of its own.
It prints a line once it is mounted, and another for each fault.
"""

import ctypes
import errno
import os
import random
import struct
import sys
import threading
import time
from pathlib import Path

LOOKUP, FORGET, GETATTR, SETATTR, OPEN, READ, WRITE, STATFS, RELEASE, FSYNC = 1, 2, 3, 4, 14, 15, 16, 17, 18, 20
FLUSH, INIT, OPENDIR, RELEASEDIR, FSYNCDIR, CREATE, INTERRUPT, BATCH_FORGET = 25, 26, 27, 29, 30, 35, 36, 42
SETS_SIZE, DIRECT_IO, ASYNC_READ, BIG_WRITES = 1 << 3, 1, 1, 1 << 5
LARGEST_WRITE = 128 << 10
# For each read or write.
CHANCE = 0.004

backing, mount = map(Path, sys.argv[1:])
nodes, lock = [None, backing], threading.Lock()


def attributes(node):
    it = nodes[node].stat()
    seconds, rest = zip(*(divmod(at, 10**9) for at in (it.st_atime_ns, it.st_mtime_ns, it.st_ctime_ns)), strict=True)
    return struct.pack("<6Q10I", node, it.st_size, it.st_blocks, *seconds, *rest, it.st_mode, 1, 0, 0, 0, 4096, 0)


def entry(name, create=False):
    path = backing / os.fsdecode(name.split(b"\0")[0])
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT * create))
    with lock:
        if path not in nodes:
            nodes.append(path)
    return struct.pack("<4Q2I", nodes.index(path), *[0] * 5) + attributes(nodes.index(path))


def fault(*kinds):
    kind = random.choice(kinds) if random.random() < CHANCE * len(kinds) else None
    if kind:
        os.write(1, f"{kind}\n".encode())
    if kind == "stall":
        time.sleep(0.3)
    elif kind in ("EIO", "ENOSPC"):
        raise OSError(getattr(errno, kind), kind)
    return kind


def answer(opcode, node, body):
    # The page cache would take a short read for the file's end, so only these files, which pass it by, have any.
    is_direct = opcode != INIT and nodes[node].suffix == ".direct"
    if opcode == INIT:
        return struct.pack("<4I2HI", 7, 22, 128 << 10, ASYNC_READ | BIG_WRITES, 16, 12, LARGEST_WRITE)
    if opcode == LOOKUP:
        return entry(body)
    if opcode == CREATE:
        return entry(body[16:], create=True) + bytes(16)
    if opcode in (GETATTR, SETATTR):
        if opcode == SETATTR and body[0] & SETS_SIZE:
            os.truncate(nodes[node], struct.unpack_from("<Q", body, 16)[0])
        return bytes(16) + attributes(node)
    if opcode in (OPEN, OPENDIR):
        return struct.pack("<QII", 0, DIRECT_IO * is_direct, 0)
    if opcode in (READ, WRITE):
        offset, size = struct.unpack_from("<QI", body, 8)
        with nodes[node].open("r+b", buffering=0) as file:
            if opcode == WRITE:
                fault("EIO", "ENOSPC", "stall")
                return struct.pack("<II", os.pwrite(file.fileno(), body[40 : 40 + size], offset), 0)
            is_short = fault("EIO", "stall", *["short"] * 9 * is_direct) == "short"
            return os.pread(file.fileno(), min(size, 4096) if is_short else size, offset)
    if opcode == STATFS:
        return struct.pack("<5Q10I", *[1 << 30] * 5, 4096, 255, 4096, *[0] * 7)
    if opcode in (RELEASE, FSYNC, FLUSH, RELEASEDIR, FSYNCDIR):
        return b""
    raise OSError(errno.ENOSYS, "not served")


def serve(device):
    while request := os.read(device, 2 * LARGEST_WRITE):
        opcode, unique, node = struct.unpack_from("<IQQ", request, 4)
        if opcode in (FORGET, BATCH_FORGET, INTERRUPT):
            continue
        try:
            status, reply = 0, answer(opcode, node, request[40:])
        except OSError as error:
            status, reply = -error.errno, b""
        os.write(device, struct.pack("<IiQ", 16 + len(reply), status, unique) + reply)


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}".encode()
if ctypes.CDLL(None, use_errno=True).mount(b"stormy", bytes(mount), b"fuse", 0, options):
    sys.exit(f"cannot mount: {os.strerror(ctypes.get_errno())}")
for _ in range(8):
    threading.Thread(target=serve, args=[device], daemon=True).start()
print("mounted", flush=True)
# It ends with whoever started it.
sys.stdin.read()
os._exit(0)
