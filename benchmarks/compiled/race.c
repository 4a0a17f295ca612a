/* Times the compiled policy, its --fma build and the peer's bare network in turns. Prints ns a call for each turn. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fused.h"
#include "same.h"

enum { INPUTS = sizeof(same_obs) / sizeof(float), KINDS = 16 };

void peer_step(const float *obs); /* It keeps its own state. */

static same_obs obs[KINDS];
static fused_obs copies[KINDS];
static same_agent same;
static fused_agent fused;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

/* The first call of a turn refills the caches, and is not counted. */
#define TIME(call) \
    for (int i = -1; i < calls; i++) { \
        if (i == 0) start = now(); \
        const int kind = (i + 1) % KINDS; \
        call; \
    } \
    printf("%f ", (now() - start) / calls)

int main(int count, char **arguments) {
    const int turns = count == 3 ? atoi(arguments[1]) : 0, calls = turns ? atoi(arguments[2]) : 0;
    same_decision decision;
    fused_decision other;
    int status = same_init(&same, 7, 0) | fused_init(&fused, 7, 0);
    double start = 0;
    for (int kind = 0; kind < KINDS; kind++)
        for (int i = 0; i < INPUTS; i++) obs[kind].obs[i] = 2. * rand() / RAND_MAX - 1;
    memcpy(copies, obs, sizeof obs);
    for (int turn = 0; turn < turns; turn++) {
        TIME(status |= fused_act(&fused, copies + kind, NULL, &other));
        TIME(status |= same_act(&same, obs + kind, NULL, &decision));
        TIME(peer_step(obs[kind].obs));
        puts("");
    }
    return status;
}
