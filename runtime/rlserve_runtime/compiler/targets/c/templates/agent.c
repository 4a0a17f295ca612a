/* An assignment could become a call to memcpy. */
INLINE void copy_bytes(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
}

/* Reads `size` bytes, lowest first. */
static uint64_t little_endian(const uint8_t *bytes, int size) {
    uint64_t number = 0;
    while (size) number = number << 8 | bytes[--size];
    return number;
}

/* The length of a name, or 0 if it is too long or is not UTF-8. */
static int name_length(const char *name) {
    int length = 0;
    while (length < NAME_BYTES && name[length]) {
        const uint32_t first = (uint8_t)name[length++];
        const int more = (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
        uint32_t code = first & (0x7fu >> more);
        for (int i = 0; i < more; i++) {
            if (length == NAME_BYTES || (uint8_t)name[length] >> 6 != 2) return 0;
            code = code << 6 | ((uint8_t)name[length++] & 63u);
        }
        const int is_shortest = more == (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        if (first >> 6 == 2 || !is_shortest || code >> 11 == 0x1b || code > 0x10ffff) return 0;
    }
    return length < NAME_BYTES ? length : 0;
}

/* By the bits, so that NaN is refused under any flags. A policy that lacks a setting takes only 0. */
INLINE int is_within(float setting, float most) { return to_bits(setting) <= to_bits(most) || to_bits(setting) == SIGN; }

INLINE int are_valid(float temperature, float epsilon) {
    return is_within(temperature, MOST_TEMPERATURE) && is_within(epsilon, MOST_EPSILON);
}

int ${name}_init(Agent *agent, uint64_t seed, uint64_t id) {
    if (!agent || (seed | id) >> 53) return ${NAME}_BAD_ARGUMENT;
    FOR_EACH((int)sizeof *agent) ((uint8_t *)agent)[i] = 0;
    agent->seed = seed;
    agent->id = id;
    agent->temperature = DEFAULT_TEMPERATURE;
    agent->epsilon = DEFAULT_EPSILON;
    return ${NAME}_OK;
}

int ${name}_init_named(Agent *agent, uint64_t seed, const char *name) {
    uint8_t digest[32], text[NAME_BYTES]; /* A copy, since `name` may be the agent's own. */
    const int length = name ? name_length(name) : 0;
    FOR_EACH(NAME_BYTES) text[i] = i < length ? (uint8_t)name[i] : 0;
    if (!length || ${name}_init(agent, seed, 0)) return ${NAME}_BAD_ARGUMENT;
    sha256(text, (size_t)length, digest);
    agent->id = little_endian(digest, 8);
    copy_bytes(agent->name, text, NAME_BYTES);
    return ${NAME}_OK;
}

void ${name}_reset(Agent *agent) {
    if (agent) FOR_EACH(STATE_FLOATS) STATE_OF(agent)[i] = 0;
}

int ${name}_act(Agent *agent, const Observations *obs, const uint8_t *mask, Decision *decision) {
    if (!agent || !obs || !decision || (mask && !${NAME}_CHOICES)) return ${NAME}_BAD_ARGUMENT;
    if (!mask && NEEDS_MASK) return ${NAME}_NO_MASK;
    if (!are_valid(agent->temperature, agent->epsilon)) return ${NAME}_BAD_SAMPLING;
    const uint64_t noise_key = draw(draw(agent->seed, agent->id), agent->t);
    const Inputs in = {obs, mask, STATE_OF(agent), NULL, noise_key, agent->temperature, agent->epsilon};
    Results out;
    const int flags = step(&in, &out);
    if (flags & BAD_INPUT) return ${NAME}_BAD_OBSERVATION;
    if (flags & BAD_MASK) return ${NAME}_BAD_MASK;
    if (flags) return flags & BAD_INDEX ? ${NAME}_BAD_INDEX : ${NAME}_NOT_FINITE;
${copy_decision}
    copy(STATE_OF(agent), out.state, STATE_FLOATS);
    agent->t++;
    return ${NAME}_OK;
}

int ${name}_act_many(Agent *agents, const Observations *obs, const uint8_t *masks, Decision *decisions, size_t count,
    int *statuses) {
    int first = ${NAME}_OK;
    if (count && (!agents || !obs || !decisions)) return ${NAME}_BAD_ARGUMENT;
    for (size_t i = 0; i < count; i++) {
        const int status = ${name}_act(agents + i, obs + i, masks ? masks + i * ${NAME}_CHOICES : NULL, decisions + i);
        if (statuses) statuses[i] = status;
        if (!first) first = status;
    }
    return first;
}
