"""Triton's real launcher, without torch, over a stand-in for NVIDIA's driver that prints each launch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

NVIDIA = Path(triton.__file__).parent / "backends" / "nvidia"
ANSWERS = r"""
#define _GNU_SOURCE
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "cuda.h"
CUresult cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER_CUDA")); return 0; }
CUresult cuGetErrorString(CUresult error, const char **words) { *words = "device kernel image is invalid"; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) {  // a binary names its toolkit
  int too_new = atoi(getenv("DRIVER_CUDA")) < 13000 && memmem(image, ((Elf64_Ehdr *)image)->e_shoff, "release 13", 10);
  return too_new ? CUDA_ERROR_INVALID_IMAGE : 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) { *value = 1024; return 0; }
CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) { *found = (CUfunction)1; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  *value = name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : 232448;
  return 0;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *start,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return !sprintf((char *)map + 16, "%ld: %lu lines of %lu, %lu bytes apart, %u at a time", (long)start, shape[1],
                  shape[0], strides[0], box[1]);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  if (config->sharedMemBytes > 65536) {  // a product, whose descriptors are each followed by their shape and strides
    printf("%s\n%s\n", (char *)arguments[0] + 16, (char *)arguments[5] + 16);
    return fflush(stdout);
  }
  printf("stream %ld, %u programs of %u threads, x %ld, out %ld, width %d, epsilon %g\n", (long)config->hStream,
         config->gridDimX, config->blockDimX, *(long *)arguments[0], *(long *)arguments[2], *(int *)arguments[6],
         *(float *)arguments[7]);
  return fflush(stdout);
}
"""
NORM = """
import sys
sys.modules["torch"] = None
import numpy as np
from paddlewheel.ops import Precision
from paddlewheel.ops.cuda import CudaBackend, Gpu, Memory
from tests.ops.cuda.interpreter import InterpretedMemory

class Launching(InterpretedMemory):
    bind = Memory.bind
    def stream(self): return 77

backend = CudaBackend(Launching(Gpu.open(0, "H100", 90, lambda: 0)))
x = backend.put(np.ones((3, 512)))
out = backend.norm(x, backend.load_norm(np.ones(512), 0.25, Precision()))
weight = backend.load_linear(np.ones((80, 512)), Precision())
with backend.variants.forcing({"linear, bfloat16": "64×16×256"}):
    backend.linear(out, weight)
print(backend._memory.gpu.processors, backend._memory.gpu.shared_bytes, backend.name)
print(x.start.lease.buffer.data_ptr(), out.start.lease.buffer.data_ptr(), weight.values.lease.buffer.data_ptr())
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton builds its launcher with a C compiler")
@pytest.mark.parametrize(("cuda", "assembler"), [("13000", ""), ("12020", "/ptxas-12.9")], ids=["580", "535"])
def test_kernels_that_the_driver_can_load_reach_it_on_our_stream_with_their_arguments(tmp_path, cuda, assembler):
    declared = set(re.findall(r"CUDAAPI (cu\w+)\(", (NVIDIA / "include" / "cuda.h").read_text()))
    others = (name + suffix for name in declared for suffix in ("", "_v2"))
    (tmp_path / "others.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in set(others))
    )
    (tmp_path / "answers.c").write_text(ANSWERS)
    build = ["gcc", "-shared", "-fPIC", "-I", NVIDIA / "include", "answers.c", "others.c", "-o", "libcuda.so.1"]
    subprocess.run([*build, "-Wl,-soname,libcuda.so.1"], cwd=tmp_path, check=True)

    # Its own cache, so that nothing linked against the stand-in outlives the test.
    paths = dict.fromkeys(("TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    root = Path(__file__).parents[3]
    done = subprocess.run(
        [sys.executable, "-c", NORM],
        cwd=root,
        env=os.environ | paths | {"DRIVER_CUDA": cuda},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    launch, rows, lines, limits, addresses = done.stdout.splitlines()
    x, out, weight = addresses.split()
    assert launch == f"stream 77, 3 programs of 256 threads, x {x}, out {out}, width 512, epsilon 0.25"
    assert rows == f"{out}: 3 lines of 512, 1024 bytes apart, 16 at a time"
    assert lines == f"{weight}: 80 lines of 512, 1024 bytes apart, 64 at a time"
    assert limits == f"132 232448 cuda/H100/triton-{triton.__version__}{assembler}"
