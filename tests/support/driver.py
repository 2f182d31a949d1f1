"""Stands in for NVIDIA's driver, so that rehost's decisions about a GPU can be tested without one.

It computes nothing. tests/gpu makes the same checks against the real driver.
"""

import subprocess

from . import write

# A script sets `in_use` and `fault` through ctypes.
_CUDA = """
int in_use, fault;
int cuInit(unsigned flags) { return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = in_use; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { return 0; }
int cuCtxPopCurrent_v2(void **context) { return 0; }
int cuMemGetInfo_v2(unsigned long *free, unsigned long *total) { return fault; }
int cuGetErrorName(int code, const char **name) { *name = code == 710 ? "CUDA_ERROR_ASSERT" : 0; return 0; }
"""
# Each file in $GPU_USE is named after a process, and holds the megabytes that it has of 1,000.
_NVML = """
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { unsigned pid; unsigned long long used; unsigned gpu, instance; } Process;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = &stdin; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *found) {
    DIR *folder = opendir(getenv("GPU_USE"));
    char path[4096];
    *count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        Process each = {atoi(entry->d_name)};
        if (!each.pid || kill(each.pid, 0)) continue;
        sprintf(path, "%s/%u", getenv("GPU_USE"), each.pid);
        FILE *file = fopen(path, "r");
        fscanf(file, "%llu", &each.used);
        fclose(file);
        each.used <<= 20;
        if (found) found[*count] = each;
        ++*count;
    }
    closedir(folder);
    return found || !*count ? 0 : 7;  /* 7 asks for a larger array. */
}
int nvmlDeviceGetMemoryInfo(void *device, unsigned long long *total_free_used) {
    Process found[64];
    unsigned count;
    nvmlDeviceGetComputeRunningProcesses_v3(device, &count, found);
    total_free_used[0] = total_free_used[1] = 1000ull << 20;
    while (count--) total_free_used[1] -= found[count].used;
    return 0;
}
"""
SET = """
import ctypes
def set_driver(name, value): ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), name).value = value
"""


def build(folder):
    """Returns the `env` under which a model's workers find it."""
    for name, code in {"cuda": _CUDA, "nvidia-ml": _NVML}.items():
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,lib{name}.so.1", "-o", f"lib{name}.so.1"]
        subprocess.run([*command, "code.c"], cwd=write(folder, {"code.c": code}), check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
