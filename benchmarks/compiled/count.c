/* Prints the instructions of a whole sampled decision on the Cortex-M4F. */
#include "board.h"
#include "same.c"

enum { CALLS = 20 };

int main(void) {
    same_agent agent;
    same_obs obs;
    same_decision decision;
    int status = same_init(&agent, 7, 0);
    FOR_EACH((int)(sizeof obs / sizeof(float))) obs.obs[i] = (float)(i % 7 - 3) / 4;
    const uint32_t start = instructions();
    FOR_EACH(CALLS) status |= same_act(&agent, &obs, NULL, &decision);
    print_number((instructions() - start) / CALLS);
    return status;
}
