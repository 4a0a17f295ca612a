/* What the npm package calls. It keeps the agents itself, and passes them through here one at a time. */

#define EXPORT(name) __attribute__((export_name(#name)))

static struct {
    Observations obs;
    uint8_t mask[${NAME}_CHOICES + !${NAME}_CHOICES];
    float state[STATE_FLOATS + !STATE_FLOATS];
    Results out;
} row;

/* In order: the observations, masks and state; and then the actions, extras, log_prob and next state. */
EXPORT(address) const void *address_of(int port) {
    const void *const addresses[] = {${addresses}};
    return addresses[port];
}

EXPORT(step) int step_row(uint32_t key_high, uint32_t key_low, double t, float temperature, float epsilon, int has_mask) {
    const uint64_t noise_key = draw((uint64_t)key_high << 32 | key_low, (uint64_t)t);
    const Inputs in = {&row.obs, has_mask ? row.mask : NULL, row.state, NULL, noise_key, temperature, epsilon};
    return step(&in, &row.out);
}

EXPORT(self_test) int test_self(void) { return ${name}_self_test(); }
