/* Written by rlserve. Do not edit it: run `rlserve compile` again.
 *
 * In order: general helpers, this policy's step, the functions of ${name}.h, and last the weights.
 */
#include "${name}.h"

#if ${NAME}_BUILD != ${build}
#error "${name}.h is from another run of rlserve compile. Run it again, with the target c."
#endif

#define FMA ${fma}
${constants}
${layer_declarations}

#include "platform.h"

#include "noise.h"

#include "maths.h"

#include "weights.h"

#include "step.h"

#include "conv.h"

#include "sha256.h"

#include "json.h"

/* ---- The step ---- */

typedef ${name}_agent Agent;
typedef ${name}_obs Observations;
typedef ${name}_decision Decision;

typedef struct {
    const Observations *obs;
    const uint8_t *mask;
    const float *state;
    const float *noise; /* NULL to draw it from `noise_key`. */
    uint64_t noise_key;
    float temperature, epsilon;
} Inputs;

typedef struct {
    Decision decision;
    float state[STATE_FLOATS + !STATE_FLOATS];
} Results;

${step}

/* ---- Agents ---- */

#define STATE_OF(agent) ${state_of}

#include "agent.c"

#include "snapshot.c"

#include "self_test.c"

const char *${name}_error(int status) {
    switch (status) {
${messages}
    }
    return "That is not a status of this policy.";
}

const char *${name}_manifest(void) {
    static const uint8_t text[] = {
${manifest}
    };
    return (const char *)text;
}

uint32_t ${name}_fingerprint(void) { return ${NAME}_FINGERPRINT; }
${gains}
/* ---- The weights ---- */

${weights}

#if defined(__clang__)
#pragma clang attribute pop
#endif
