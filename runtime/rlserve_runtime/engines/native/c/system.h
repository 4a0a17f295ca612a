/* What differs between Windows and POSIX: aligned memory, threads, and asking what the processor has. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#if defined(_WIN32)
#include <cpuid.h>
#include <malloc.h>
#include <process.h>

/* Declared here, because windows.h has types named as the Kinds are. */
__declspec(dllimport) unsigned long WaitForSingleObject(void *handle, unsigned long milliseconds);
__declspec(dllimport) int CloseHandle(void *handle);
#define INFINITE 0xffffffff

static inline bool aligned_new(void **memory, size_t size) { return (*memory = _aligned_malloc(size, 64)); }
static inline void aligned_free(void *memory) { _aligned_free(memory); }

typedef void *Thread;
typedef unsigned ThreadResult;

static inline bool thread_start(Thread *thread, ThreadResult (*function)(void *), void *argument) {
    return (*thread = (Thread)_beginthreadex(NULL, 0, function, argument, 0, NULL));
}

static inline void thread_join(Thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

/* Whether the processor has these features of CPUID's leaves 1 and 7, and the system saves these registers (XCR0).
 * __builtin_cpu_supports would need the compiler's runtime library, which is not linked. */
static inline bool has_features(unsigned leaf_1, unsigned leaf_7, unsigned registers) {
    unsigned a, b, c, d;
    leaf_1 |= bit_OSXSAVE | bit_AVX;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & leaf_1) != leaf_1) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & leaf_7) != leaf_7) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & registers) == registers;
}

#define HAS_AVX2 has_features(bit_FMA, bit_AVX2, 0x06)
#define HAS_AVX512 has_features(bit_FMA, bit_AVX2 | bit_AVX512F, 0xe6)

#else
#include <pthread.h>

static inline bool aligned_new(void **memory, size_t size) { return posix_memalign(memory, 64, size) == 0; }
static inline void aligned_free(void *memory) { free(memory); }

typedef pthread_t Thread;
typedef void *ThreadResult;

static inline bool thread_start(Thread *thread, ThreadResult (*function)(void *), void *argument) {
    return pthread_create(thread, NULL, function, argument) == 0;
}

static inline void thread_join(Thread thread) { pthread_join(thread, NULL); }

#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define HAS_AVX512 __builtin_cpu_supports("avx512f")
#endif
