import platform
import subprocess
import sys

import pytest

# Prints whether a block that follows a larger, freed one lies in the heap, from which it could not be given back.
PLACE = """
import ctypes, sys
from toolkit.upstream.allocator import return_freed_tensors
if sys.argv[1] == "set":
    return_freed_tensors()
bytearray(16 << 20)
block = bytearray(4 << 20)
address = ctypes.addressof(ctypes.c_char.from_buffer(block))
heaps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
print(any(int(start, 16) <= address < int(end, 16) for start, end in heaps))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is set")
@pytest.mark.parametrize(("setting", "is_in_heap"), [("default", "True"), ("set", "False")])
def test_large_blocks_stay_out_of_the_heap(setting, is_in_heap):
    assert subprocess.check_output([sys.executable, "-c", PLACE, setting], text=True).strip() == is_in_heap
