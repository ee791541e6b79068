// A stand-in for libcuda.so.1, through which Triton's own loader and launcher run. It notes the last launch.

#include "cuda.h"

long long launches, programs, threads, stream, first_arguments[4];

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    launches++;
    programs = config->gridDimX, threads = config->blockDimX, stream = (long long)config->hStream;
    for (int index = 0; index < 4; index++) first_arguments[index] = *(long long *)arguments[index];
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *result, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)result = pointer;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *result) { *result = (CUcontext)1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *result, int index) { *result = index; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *result, CUdevice_attribute a, CUdevice d) { *result = 232448; return CUDA_SUCCESS; }
CUresult cuFuncGetAttribute(int *result, CUfunction_attribute a, CUfunction f) { *result = 1024; return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *result, const void *image) { *result = (CUmodule)1; return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *result, CUmodule m, const char *name) { *result = (CUfunction)1; return CUDA_SUCCESS; }

// Triton links against these, and has no cause to call them here.
#define UNUSED(name) int unused_##name(void) __asm__(#name); int unused_##name(void) { return CUDA_ERROR_NOT_SUPPORTED; }
UNUSED(cuCtxGetLimit) UNUSED(cuCtxSetCurrent) UNUSED(cuCtxSetLimit) UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuFuncSetAttribute) UNUSED(cuFuncSetCacheConfig) UNUSED(cuGetErrorString)
