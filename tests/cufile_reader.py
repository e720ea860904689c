"""cufile_reader.py LIBRARY FILE CALLS [THEN]: dlopens a libcufile, reads and checks CALLS MiB, and runs THEN."""

import ctypes
import os
import sys

MIB = 1 << 20
name, path, calls, *then = sys.argv[1:]
cufile = ctypes.CDLL(name)
cufile.cuFileRead.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 3
descriptor, handle, memory = os.open(path, os.O_RDONLY), ctypes.c_void_p(), ctypes.create_string_buffer(MIB)
assert cufile.cuFileDriverOpen() == 0
assert cufile.cuFileHandleRegister(ctypes.byref(handle), (ctypes.c_int64 * 3)(1, descriptor, 0)) == 0


def read(count):
    for number in range(count):
        assert cufile.cuFileRead(handle, memory, MIB, number * MIB, 0) == MIB
    # One call's worth, or the check itself would be most of what the program reads.
    assert not count or memory.raw == os.pread(descriptor, MIB, (count - 1) * MIB)


read(int(calls))
exec("".join(then))
