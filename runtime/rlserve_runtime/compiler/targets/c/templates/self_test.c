/* ---- The reference trajectory, as the policy's source framework computed it ---- */

typedef struct {
    Observations obs;
    uint8_t mask[${NAME}_CHOICES + !${NAME}_CHOICES];
    float state[STATE_FLOATS + !STATE_FLOATS], noise[NOISE_FLOATS + !NOISE_FLOATS], temperature, epsilon;
    Results expected;
    float tolerances[${result_count}][2]; /* Absolute and relative, for each result. */
} Reference;

static const Reference references[] = {
${references}
};

INLINE int is_close(float actual, float expected, const float tolerance[2]) {
    const float most = tolerance[0] + tolerance[1] * (expected < 0 ? -expected : expected);
    return is_finite(actual) && actual - expected <= most && expected - actual <= most;
}

#define EXPECT(result, size, element) \
    FOR_EACH(size) \
        if (!is_close((float)out.element, (float)each->expected.element, each->tolerances[result])) \
            return ${NAME}_SELF_TEST_FAILED

int ${name}_self_test(void) {
    const volatile float odd = 4097; /* Its square is not a float, so a fused multiply-add would leave 1. */
    if (draw(0, 0) != 0xE220A8397B1DCDAFu || (!FMA && odd * odd - 16785408 != 0))
        return ${NAME}_SELF_TEST_FAILED;
    for (const Reference *each = references; each < references + sizeof references / sizeof *each; each++) {
        int has_mask = NEEDS_MASK;
        FOR_EACH(${NAME}_CHOICES) has_mask |= !each->mask[i];
        const uint8_t *mask = has_mask ? each->mask : NULL;
        const Inputs in = {&each->obs, mask, each->state, each->noise, 0, each->temperature, each->epsilon};
        Results out;
        step(&in, &out);
${expectations}
    }
    return ${NAME}_OK;
}
