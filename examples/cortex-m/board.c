#include "board.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xe000ed88)
#define SYSTICK_CONTROL REGISTER(0xe000e010)
#define SYSTICK_RELOAD REGISTER(0xe000e014)
#define SYSTICK_VALUE REGISTER(0xe000e018)

enum { WRITE_TEXT = 0x04, EXIT = 0x20, APPLICATION_EXIT = 0x20026 };

int main(void);
extern char stack_top[];

/* Asks the debugger, which here is qemu. */
static void semihost(uint32_t operation, const void *argument) {
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void stop(uint32_t status) {
    const uint32_t reason[] = {APPLICATION_EXIT, status};
    semihost(EXIT, reason);
}

void print(const char *text) { semihost(WRITE_TEXT, text); }

void print_number(uint32_t number) {
    const char digit[] = {(char)('0' + number % 10), 0};
    if (number >= 10) print_number(number / 10);
    print(digit);
}

uint32_t instructions(void) { return 40 * (-SYSTICK_VALUE & 0xffffff); }

/* There are no mutable globals, so there is no RAM to set up. */
void start(void) {
    COPROCESSOR_ACCESS |= 0xf << 20; /* Turns the FPU on. */
    __asm__ volatile("dsb; isb" ::: "memory");
    SYSTICK_RELOAD = 0xffffff;
    SYSTICK_VALUE = 0;
    SYSTICK_CONTROL = 5;
    stop((uint32_t)main());
}

static void fault(void) {
    print("The processor faulted.\n");
    stop(3);
}

__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {start, fault, fault}};
