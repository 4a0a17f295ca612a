// Runs a block's threads on one CPU thread, as fibers that switch only at barriers.
//
// This code is never instrumented. It tells a sanitizer of the switches, if one is loaded. ThreadSanitizer learns that
// only barriers order a block's threads. Blocks run in turn, so only a change of order shows a race between them.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "thread.h"

extern "C" {
[[gnu::weak]] void *__tsan_get_current_fiber(), *__tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void *fiber, unsigned flags), __tsan_acquire(void *), __tsan_release(void *);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void *fake_stack, const void **bottom, size_t *size);
}

namespace blocks {

enum { MOST_THREADS = 1024, STACK = 256 << 10, NO_SYNC = 1, FINISHED = -1 };

struct Kernel {
    void (*entry)(const void *call);
    Thread *thread;
    void **shared;
};

struct Fiber {
    void *registers[5], *tsan;
    const void *stack;
    size_t stack_size;
    bool has_started;
    int line; // Of the barrier at which it waits.
};

static Fiber fibers[MOST_THREADS], scheduler, *running;
static const Kernel *kernel;
static const void *call;
static unsigned phase;
static char barriers[2], start, finish; // ThreadSanitizer knows each by its address.

static void acquire(void *edge) { __tsan_acquire ? __tsan_acquire(edge) : void(); }
static void release(void *edge) { __tsan_release ? __tsan_release(edge) : void(); }
static void begin();

// swapcontext would make a system call each time.
[[gnu::noinline]] static void jump(Fiber *to) {
    if (to == &scheduler || to->has_started) __builtin_longjmp(to->registers, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {const_cast<void *>(to->stack), 0, STACK};
    makecontext(&context, begin, 0);
    to->has_started = true;
    setcontext(&context);
}

[[gnu::noinline]] static void switch_to(Fiber *from, Fiber *to) {
    void *fake_stack = nullptr;
    if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_size);
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to->tsan, NO_SYNC);
    if (!__builtin_setjmp(from->registers)) jump(to);
    if (!__sanitizer_finish_switch_fiber) return;
    if (from == &scheduler) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
    else __sanitizer_finish_switch_fiber(fake_stack, &scheduler.stack, &scheduler.stack_size);
}

static void barrier(int line) {
    char *edge = barriers + phase % 2;
    release(edge);
    running->line = line;
    switch_to(running, &scheduler);
    acquire(edge);
}

static void begin() {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_size);
    for (;;) {
        acquire(&start);
        kernel->entry(call);
        release(&finish);
        running->line = FINISHED;
        switch_to(running, &scheduler);
    }
}

static void run_block(unsigned threads, size_t shared_bytes, bool backwards) {
    *kernel->shared = memset(malloc(shared_bytes), 0xff, shared_bytes); // NaN until it is written.
    release(&start);
    do {
        for (unsigned turn = 0; turn < threads; turn++) {
            kernel->thread->index = {backwards ? threads - 1 - turn : turn, 0};
            switch_to(&scheduler, running = fibers + kernel->thread->index.x);
        }
        for (unsigned i = 0; i < threads; i++)
            if (fibers[i].line != fibers[0].line) fputs("shim: a barrier is divergent\n", stderr), abort();
        phase++;
    } while (fibers[0].line != FINISHED);
    acquire(&finish);
    free(*kernel->shared);
}

// With SHIM_BACKWARDS set, the blocks and each one's threads run from the last to the first.
static void run(const Kernel &launched, const void *parameter, unsigned across, unsigned down, unsigned threads,
                size_t shared_bytes) {
    const bool backwards = getenv("SHIM_BACKWARDS");
    kernel = &launched, call = parameter, kernel->thread->barrier = barrier;
    if (__tsan_get_current_fiber) scheduler.tsan = __tsan_get_current_fiber();
    for (Fiber *fiber = fibers; fiber < fibers + threads; fiber++) {
        if (fiber->stack) continue;
        fiber->stack = malloc(fiber->stack_size = STACK);
        if (__tsan_create_fiber) fiber->tsan = __tsan_create_fiber(0);
    }
    for (unsigned turn = 0; turn < across * down; turn++) {
        const unsigned block = backwards ? across * down - 1 - turn : turn;
        kernel->thread->block = {block % across, block / across};
        run_block(threads, shared_bytes, backwards);
    }
}

} // namespace blocks
