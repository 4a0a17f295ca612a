/* CUDA's libraries, as far as they can be imitated in host memory. No kernel of onnxruntime's runs.
 * Transfers, launches and waits are appended to the file that CUDA_CALLS names, as "name bytes stream". */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_CONTEXT = 201 };
static _Thread_local int pushed;

static int note(const char *name, size_t bytes, void *stream) {
    FILE *file = getenv("CUDA_CALLS") ? fopen(getenv("CUDA_CALLS"), "a") : NULL;
    if (file) fprintf(file, "%s %zu %zu\n", name, bytes, (size_t)stream), fclose(file);
    return 0;
}
static int allocate(void **out, size_t bytes, int filler) {
    *out = memset(aligned_alloc(256, (bytes | 255) + 1), filler, bytes);
    return note("allocate", bytes, NULL);
}
static int handle(void **out) { *out = malloc(1); return 0; }
static int copy(const char *name, void *to, void *from, size_t bytes, void *stream) {
    memmove(to, from, bytes);
    return note(name, bytes, stream);
}

/* The driver, which rlserve calls itself. Where values are computed, new memory is NaN. */
#define IN_CONTEXT(call) { return pushed ? (call) : INVALID_CONTEXT; }
int cuGetErrorString(int status, const char **text) { *text = "the stand-in refused"; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stand-in GPU"); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return handle(context); }
int cuCtxPushCurrent_v2(void *context) { pushed++; return 0; }
int cuCtxPopCurrent_v2(void **context) IN_CONTEXT((pushed--, 0))
int cuCtxSynchronize(void) IN_CONTEXT(note("wait_for_device", 0, NULL))
int cuStreamCreate(void **stream, unsigned flags) IN_CONTEXT(handle(stream))
int cuStreamSynchronize(void *stream) IN_CONTEXT(note("wait", 0, stream))
int cuMemAlloc_v2(void **out, size_t bytes) IN_CONTEXT(allocate(out, bytes, getenv("CUDA_ZEROS") ? 0 : 0xFF))
int cuMemAllocHost_v2(void **out, size_t bytes) IN_CONTEXT(allocate(out, bytes, 0xFF))
int cuMemFree_v2(void *memory) IN_CONTEXT((free(memory), note("free", 0, NULL)))
int cuMemFreeHost(void *memory) IN_CONTEXT((free(memory), note("free", 0, NULL)))
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t n, void *stream) IN_CONTEXT(copy("upload", to, from, n, stream))
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t n, void *stream) IN_CONTEXT(copy("download", to, from, n, stream))
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t n, void *stream) IN_CONTEXT(copy("within", to, from, n, stream))

static uint64_t draw(uint64_t key, uint64_t index) {
    uint64_t z = key + 0x9E3779B97F4A7C15 * (index + 1);
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}
/* The only kernel that rlserve launches makes noise. */
int cuLaunchKernel(void *kernel, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void *stream, uint64_t **parameters, void *extra) {
    uint64_t *rows = (uint64_t *)*parameters[0], total = *parameters[2], columns = *parameters[3];
    float *out = (float *)*parameters[1];
    for (uint64_t i = 0; i < total && i < (uint64_t)blocks * threads; i++) {
        uint64_t *row = rows + i / columns * 2;
        out[i] = ((draw(draw(row[0], row[1]), i % columns) >> 41) + 0.5f) / (1 << 23);
    }
    return pushed ? note("noise", 0, stream) : INVALID_CONTEXT;
}

/* The runtime, which onnxruntime calls. */
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDeviceProperties(char *properties, int device) {
    /* Offsets in CUDA 13's cudaDeviceProp: shared memory, warp, threads, grid, major version, processors. */
    static const int fields[][2] = {{296, 49152}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64},
                                    {336, 1 << 30}, {340, 65535}, {344, 65535}, {360, 9}, {384, 132}, {604, 2048}};
    memset(properties, 0, 1008);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) memcpy(properties + fields[i][0], &fields[i][1], 4);
    return 0;
}
int cudaMalloc(void **out, size_t bytes) { return allocate(out, bytes, 0); }
int cudaMallocHost(void **out, size_t bytes) { return allocate(out, bytes, 0); }
int cudaFree(void *memory) { return memory ? note("free", 0, NULL) : 0; }
static const char *const directions[] = {"host", "upload", "download", "within", "any"};
int cudaMemcpy(void *to, void *from, size_t n, int kind) { return copy(directions[kind], to, from, n, NULL); }
int cudaStreamCreateWithFlags(void **stream, unsigned flags) { return handle(stream); }
int cudaStreamSynchronize(void *stream) { return note("wait", 0, stream); }
int cudaDeviceSynchronize(void) { return note("wait_for_device", 0, NULL); }

/* A graph repeats its uploads from the addresses that it captured. One whose source has since changed is "stale". */
typedef struct Upload { void *from, *bytes; size_t n; struct Upload *next; } Upload;
static Upload **capturing;
int cudaMemcpyAsync(void *to, void *from, size_t n, int kind, void *stream) {
    if (capturing && kind == 1) {
        Upload upload = {from, memcpy(malloc(n), from, n), n, *capturing};
        *capturing = memcpy(malloc(sizeof upload), &upload, sizeof upload);
    }
    return copy(directions[kind], to, from, n, stream);
}
int cudaStreamBeginCapture(void *stream, int mode) {
    capturing = calloc(1, sizeof *capturing);
    return note("capture", 0, stream);
}
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing != NULL; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) {
    *graph = capturing, capturing = NULL;
    return note("captured", 0, stream);
}
int cudaGraphInstantiate(void **executable, void *graph, unsigned long long flags) { *executable = graph; return 0; }
int cudaGraphLaunch(Upload **graph, void *stream) {
    for (Upload *upload = *graph; upload; upload = upload->next)
        if (memcmp(upload->from, upload->bytes, upload->n)) note("stale", upload->n, stream);
    return note("graph", 0, stream);
}
int cublasCreate_v2(void **out) { return handle(out); }
int cublasLtCreate(void **out) { return handle(out); }
