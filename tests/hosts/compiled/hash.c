/* Prints the FNV-1a hash of 1,000 sampled decisions. test_same_bits.py has the same observations. */
#include "policy.h"

#ifdef __arm__
#include "board.h"
#else
#include <stdio.h>
#define print_number(number) printf("%lu", (unsigned long)(number))
#endif

int main(void) {
    union { policy_obs obs; float floats[sizeof(policy_obs) / 4]; } in;
    union { policy_decision decision; uint32_t words[sizeof(policy_decision) / 4]; } out;
    policy_agent agent;
    uint32_t random = 1, hash = 2166136261u;
    if (policy_self_test() || policy_init_named(&agent, 7, "player-\303\251")) return 1;
    for (int step = 0; step < 1000; step++) {
        for (size_t i = 0; i < sizeof in / 4; i++) {
            random = random * 1664525u + 1013904223u;
            in.floats[i] = (float)((int32_t)(random >> 8) - 8388608) / 8388608;
        }
        agent.temperature = step % 10 == 8 ? 0.f : step % 10 == 9 ? 0.75f : 1.f;
        if (policy_act(&agent, &in.obs, NULL, &out.decision)) return 2;
        for (size_t i = 0; i < sizeof out / 4; i++) hash = (hash ^ out.words[i]) * 16777619u;
    }
    print_number(hash);
    return 0;
}
