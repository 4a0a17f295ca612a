// A libcuda whose kernels run on the CPU, for NVIDIA's own bindings to load.
//
// It is as strict as a card, or stricter. Work runs only when its stream is waited for, new memory is NaN, and each
// address must lie in an allocation of the current device. Calls are appended to the file that CUDA_CALLS names.
#include <dlfcn.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "blocks.h"

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, INVALID_HANDLE = 400, NOT_FOUND = 500 };

struct Card {
    const char *name;
    int major, minor, shared_bytes, processors;
};

// The second has one processor, so that a small batch takes the largest tiles.
static Card cards[] = {{"Shim of an H100", 9, 0, 227 << 10, 132},
                       {"Shim of one processor", 9, 0, 227 << 10, 1},
                       {"Shim of a small sm_75", 7, 5, 64 << 10, 2}};

struct Allocation {
    size_t size;
    const Card *card; // None for pinned memory.
};

struct Function {
    const void *cubin;
    std::string name;
    const Card *card;
    int shared_limit = 48 << 10;
    blocks::Kernel kernel{}; // Built at its first launch, as many never have one.
    size_t call_bytes = 0;
};

static std::recursive_mutex lock;
static std::map<uintptr_t, Allocation> allocations;
static std::map<void *, std::deque<std::function<void()>>> streams;
static thread_local const Card *contexts[64];
static thread_local int depth;
static void *(*find_module)(const void *cubin);

static const Card *current() { return depth ? contexts[depth - 1] : nullptr; }

static int note(const char *name, size_t bytes = 0, void *stream = nullptr) {
    if (FILE *file = getenv("CUDA_CALLS") ? fopen(getenv("CUDA_CALLS"), "a") : nullptr)
        fprintf(file, "%s %zu %zu\n", name, bytes, (size_t)stream), fclose(file);
    return OK;
}

static bool is_allocated(const void *pointer, size_t size, bool may_be_pinned = false) {
    auto after = allocations.upper_bound((uintptr_t)pointer);
    if (after == allocations.begin()) return false;
    auto [start, found] = *--after;
    return (uintptr_t)pointer + size <= start + found.size && (found.card ? found.card == current() : may_be_pinned);
}

static void drain(void *stream) {
    for (auto &queue = streams[stream]; !queue.empty(); queue.pop_front()) queue.front()();
}

static void drain_all() {
    for (auto &[stream, queue] : streams) drain(stream);
}

static int allocate(void **out, size_t size, const Card *card) {
    if (!size) return INVALID_VALUE;
    if (size > 1ull << 32 || posix_memalign(out, 256, size)) return OUT_OF_MEMORY;
    allocations[(uintptr_t)memset(*out, getenv("CUDA_ZEROS") ? 0 : 0xff, size)] = {size, card};
    return note("allocate", size);
}

static int release(void *memory) {
    drain_all();
    if (!allocations.erase((uintptr_t)memory)) return INVALID_VALUE;
    return free(memory), note("free");
}

static int copy(const char *name, void *to, void *from, size_t size, void *stream, bool is_valid) {
    if (!is_valid) return INVALID_VALUE;
    streams[stream].push_back([=] { memcpy(to, from, size); });
    return note(name, size, stream);
}

#define IN_CONTEXT \
    std::lock_guard guard(lock); \
    if (!current()) return INVALID_CONTEXT

extern "C" {

// `find` takes a cubin, and returns the library that the same source gives on the CPU.
void shim_find_modules_with(void *(*find)(const void *cubin)) { find_module = find; }

int cuGetProcAddress_v2(const char *name, void **out, int, uint64_t, void *) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *out = dlsym(self, (std::string("shim_") + name).c_str());
    return OK;
}

int shim_cuInit(unsigned) { return OK; }
int shim_cuDriverGetVersion(int *version) { return *version = 13000, OK; }
int shim_cuDeviceGetCount(int *count) { return *count = std::size(cards), OK; }
int shim_cuDeviceGet(int *device, int index) { return *device = index, OK; }
int shim_cuDeviceGetName(char *name, int size, int device) { return strncpy(name, cards[device].name, size), OK; }

int shim_cuDeviceGetAttribute(int *value, int attribute, int device) {
    const Card &card = cards[device];
    const std::map<int, int> known{
        {13, 1980000}, {16, card.processors}, {75, card.major}, {76, card.minor}, {97, card.shared_bytes}};
    return known.count(attribute) ? (*value = known.at(attribute), OK) : INVALID_VALUE;
}

int shim_cuDevicePrimaryCtxRetain(const Card **context, int device) { return *context = cards + device, OK; }
int shim_cuCtxPushCurrent(const Card *context) { return contexts[depth++] = context, OK; }
int shim_cuCtxPopCurrent(const Card **context) { return depth ? (*context = contexts[--depth], OK) : INVALID_CONTEXT; }

int shim_cuStreamCreate(void **stream, unsigned) {
    IN_CONTEXT;
    return *stream = malloc(1), OK;
}

int shim_cuStreamSynchronize(void *stream) {
    IN_CONTEXT;
    return drain(stream), note("wait", 0, stream);
}

int shim_cuCtxSynchronize() {
    IN_CONTEXT;
    return drain_all(), note("wait_for_device");
}

int shim_cuMemAlloc(void **out, size_t size) {
    IN_CONTEXT;
    return allocate(out, size, current());
}

int shim_cuMemAllocHost(void **out, size_t size) {
    IN_CONTEXT;
    return allocate(out, size, nullptr);
}

int shim_cuMemFree(void *memory) {
    IN_CONTEXT;
    return release(memory);
}

int shim_cuMemFreeHost(void *memory) { return shim_cuMemFree(memory); }

int shim_cuMemcpyHtoDAsync(void *to, void *from, size_t size, void *stream) {
    IN_CONTEXT;
    return copy("upload", to, from, size, stream, is_allocated(to, size));
}

int shim_cuMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) {
    IN_CONTEXT;
    return copy("download", to, from, size, stream, is_allocated(from, size));
}

int shim_cuMemcpyDtoDAsync(void *to, void *from, size_t size, void *stream) {
    IN_CONTEXT;
    return copy("within", to, from, size, stream, is_allocated(to, size) && is_allocated(from, size));
}

int shim_cuModuleLoadData(const void **module, const void *cubin) {
    IN_CONTEXT;
    return memcmp(*module = cubin, "\177ELF", 4) ? INVALID_IMAGE : OK;
}

int shim_cuModuleUnload(void *) { return OK; }

int shim_cuModuleGetFunction(Function **function, const void *module, const char *name) {
    IN_CONTEXT;
    return *function = new Function{module, name, current()}, OK;
}

int shim_cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute != 8 || value > function->card->shared_bytes) return INVALID_VALUE;
    return function->shared_limit = value, OK;
}

int shim_cuLaunchKernel(Function *function, unsigned across, unsigned down, unsigned deep, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream,
                        const uint64_t **parameters, void **extra) {
    void *library = function->call_bytes ? nullptr : find_module(function->cubin); // Python's, so outside the lock.
    IN_CONTEXT;
    if (library && !function->call_bytes) {
        auto entry = (void (*)(const void *))dlsym(library, ("shim_" + function->name).c_str());
        function->kernel = {entry, (Thread *)dlsym(library, "shim_thread"), (void **)dlsym(library, "shim_shared")};
        function->call_bytes = *(size_t *)dlsym(library, "shim_call_bytes");
    }
    if (!function->kernel.entry) return NOT_FOUND;
    if (function->card != current()) return INVALID_HANDLE;
    if (!across || !down || down > 65535 || deep * threads_y * threads_z != 1 || threads > blocks::MOST_THREADS ||
        shared_bytes > (unsigned)function->shared_limit || function->call_bytes > 4096 || extra)
        return INVALID_VALUE;
    std::vector<uint64_t> call(parameters[0], parameters[0] + function->call_bytes / 8);
    for (uint64_t word : call) // No count or float is this large, so it is an address.
        if (word >> 32 && !is_allocated((void *)word, 0, true)) return INVALID_VALUE;
    streams[stream].push_back([=] { blocks::run(function->kernel, call.data(), across, down, threads, shared_bytes); });
    return note("launch", across * down, stream);
}
}
