/* Gives libFuzzer's bytes to the policy as a snapshot, with a checksum that fits, and then as an observation. */
#include <stdlib.h>
#include <string.h>

#include "policy.c"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    policy_agent agent, again;
    policy_obs obs;
    policy_decision decision;
    uint8_t saved[POLICY_SNAPSHOT_BYTES], mask[POLICY_CHOICES];
    if (size < DIGEST + sizeof obs + sizeof mask) return 0;

    uint8_t *sealed = memcpy(malloc(size), data, size);
    sha256(sealed, size - DIGEST, sealed + size - DIGEST);
    policy_init(&agent, 0, 0);
    policy_restore(&agent, sealed, size);
    free(sealed);
    if (policy_restore(&again, saved, policy_snapshot(&agent, saved)) || again.id != agent.id) abort();

    memcpy(&obs, data + size - sizeof obs, sizeof obs);
    FOR_EACH(POLICY_CHOICES) mask[i] = data[size - sizeof obs - 1 - i] % 16 != 1;
    if (!policy_act(&agent, &obs, mask, &decision) && !is_finite(decision.log_prob)) abort();
    return 0;
}
