/* Prints the most stack that the policy's functions used, and what its header allows. */
#include "policy.h"

#ifdef __arm__
#include "board.h"
#else
#include <stdio.h>
#define print(text) printf(text)
#define print_number(number) printf("%lu", (unsigned long)(number))
#endif

enum { PAINTED = 2 * POLICY_STACK_BYTES, PAINT = 0xa5 };

/* Paints the stack below its caller, or measures how much of the paint is gone. */
__attribute__((noinline)) static uint32_t visit(int is_painting) {
    volatile uint8_t below[PAINTED];
    uint32_t clean = 0;
    for (int i = 0; is_painting && i < PAINTED; i++) below[i] = PAINT;
    while (clean < PAINTED && below[clean] == PAINT) clean++;
    return PAINTED - clean;
}

int main(void) {
    static const policy_obs obs;
    policy_agent agent;
    policy_decision decision;
    uint8_t bytes[POLICY_SNAPSHOT_BYTES], mask[POLICY_CHOICES + 1];
    for (int i = 0; i < POLICY_CHOICES; i++) ((volatile uint8_t *)mask)[i] = 1;
    visit(1);
    int status = policy_self_test() | policy_init_named(&agent, 7, "name");
    policy_act_many(&agent, &obs, POLICY_CHOICES ? mask : NULL, &decision, 1, NULL); /* It runs even on a bad observation. */
    status |= policy_restore(&agent, bytes, policy_snapshot(&agent, bytes));
    print_number(visit(0));
    print(" ");
    print_number(POLICY_STACK_BYTES);
    return status;
}
