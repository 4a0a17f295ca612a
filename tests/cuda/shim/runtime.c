/* The libraries of onnxruntime's CUDA provider, as far as host memory can imitate them. No kernel runs.
 * Transfers and waits are appended to the file that CUDA_CALLS names, as "name bytes stream". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int note(const char *name, size_t bytes, void *stream) {
    FILE *file = getenv("CUDA_CALLS") ? fopen(getenv("CUDA_CALLS"), "a") : NULL;
    if (file) fprintf(file, "%s %zu %zu\n", name, bytes, (size_t)stream), fclose(file);
    return 0;
}
static int allocate(void **out, size_t bytes) {
    *out = memset(aligned_alloc(256, (bytes | 255) + 1), 0, bytes);
    return note("allocate", bytes, NULL);
}
static int handle(void **out) { *out = malloc(1); return 0; }
static int copy(const char *name, void *to, void *from, size_t bytes, void *stream) {
    memmove(to, from, bytes);
    return note(name, bytes, stream);
}

int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaGetDeviceCount(int *count) { *count = 3; return 0; }
int cudaGetDeviceProperties(char *properties, int device) {
    /* Offsets in CUDA 13's cudaDeviceProp: shared memory, warp, threads, grid, major version, processors. */
    static const int fields[][2] = {{296, 49152}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},
                                    {336, 1 << 30}, {340, 65535}, {344, 65535}, {360, 9}, {384, 132}, {604, 2048}};
    memset(properties, 0, 1008);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(properties + fields[i][0], &fields[i][1], 4);
    return 0;
}
int cudaMalloc(void **out, size_t bytes) { return allocate(out, bytes); }
int cudaMallocHost(void **out, size_t bytes) { return allocate(out, bytes); }
int cudaFree(void *memory) { return memory ? note("free", 0, NULL) : 0; }
static const char *const directions[] = {"host", "upload", "download", "within", "any"};
int cudaMemcpy(void *to, void *from, size_t n, int kind) { return copy(directions[kind], to, from, n, NULL); }
int cudaStreamCreateWithFlags(void **stream, unsigned flags) { return handle(stream); }
int cudaStreamSynchronize(void *stream) { return note("wait", 0, stream); }
int cudaDeviceSynchronize(void) { return note("wait_for_device", 0, NULL); }

int cudaMemcpyAsync(void *to, void *from, size_t n, int kind, void *stream) {
    return copy(directions[kind], to, from, n, stream);
}
int cublasCreate_v2(void **out) { return handle(out); }
int cublasLtCreate(void **out) { return handle(out); }
