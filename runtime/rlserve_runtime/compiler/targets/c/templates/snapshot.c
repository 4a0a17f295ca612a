/* ---- Snapshots: a prefix, a JSON header, the agent's record, its state, and a checksum ---- */

enum { MAGIC = 0x53534c52, SNAPSHOT_VERSION = 1, PREFIX = 12, RECORD = 32, DIGEST = 32 };

static const char state_shapes[] = ${state_shapes};

static uint8_t *put_bytes(uint8_t *to, uint64_t number, int size) {
    for (; size; size--, number >>= 8) *to++ = (uint8_t)number;
    return to;
}

/* A setting's bits as a snapshot holds them. The float nearest to 1e30 is above that limit. */
static uint32_t stored_bits(float setting) {
    const uint32_t bits = to_bits(setting) & ~SIGN;
    return bits >> 23 ? bits - (bits == to_bits(1e30f)) : 0;
}

/* A setting that is at its default is left out of the header, and is NaN in the record. */
static uint8_t *put_option(uint8_t *to, const char *key, float setting, float usual) {
    const uint32_t bits = stored_bits(setting);
    if (setting == usual) return to;
    return put_number(put_text(to, key), bits ? (bits & 0x7fffff) | 0x800000 : 0, (int)(bits >> 23) - 150);
}

/* Doubles are converted by their bits, since a microcontroller would need a library for them. */
static uint8_t *put_setting(uint8_t *to, float setting, float usual) {
    const uint64_t bits = stored_bits(setting), widened = bits ? (bits << 29) + ((uint64_t)(1023 - 127) << 52) : 0;
    return put_bytes(to, setting == usual ? (uint64_t)0x7ff8 << 48 : widened, 8);
}

static float read_setting(const uint8_t *bytes, float usual) {
    const uint64_t bits = little_endian(bytes, 8), size = bits << 1 >> 1;
    if (size > (uint64_t)0x7ff << 52) return usual;
    if ((size && bits != size) || size >> 52 > 1023 + 127) return QUIET_NAN;
    if (size >> 52 <= 1023 - 127) return 0;
    return to_float((uint32_t)((size - ((uint64_t)(1023 - 127) << 52) + 0xfffffff + (size >> 29 & 1)) >> 29));
}

size_t ${name}_snapshot(const Agent *agent, uint8_t bytes[${NAME}_SNAPSHOT_BYTES]) {
    if (!agent || !bytes || !are_valid(agent->temperature, agent->epsilon) || (agent->seed | agent->t) >> 53) return 0;
    if (agent->name[0] ? !name_length(agent->name) : agent->id >> 53 != 0) return 0;
    uint8_t *to = put_text(bytes + PREFIX, "{\"kind\":\"agent\",\"policy_id\":");
    to = put_number(put_text(put_string(to, ${NAME}_POLICY_ID), ",\"seed\":"), agent->seed, 0);
    to = put_text(to, ",\"wishes\":{\"extras\":[]");
    to = put_option(to, ",\"temperature\":", agent->temperature, DEFAULT_TEMPERATURE);
    to = put_option(to, ",\"epsilon\":", agent->epsilon, DEFAULT_EPSILON);
    to = put_text(put_text(put_text(to, "},\"state\":"), state_shapes), ",\"ids\":[");
    to = put_text(agent->name[0] ? put_string(to, agent->name) : put_number(to, agent->id, 0), "]}");
    put_bytes(put_bytes(put_bytes(bytes, MAGIC, 4), SNAPSHOT_VERSION, 4), (uint64_t)(to - bytes - PREFIX), 4);
    to = put_bytes(put_bytes(to, agent->seed, 8), agent->t, 8);
    to = put_setting(put_setting(to, agent->temperature, DEFAULT_TEMPERATURE), agent->epsilon, DEFAULT_EPSILON);
    FOR_EACH(STATE_FLOATS) to = put_bytes(to, to_bits(STATE_OF(agent)[i]), 4);
    sha256(bytes, (size_t)(to - bytes), to);
    return (size_t)(to - bytes) + DIGEST;
}

/* Whether the header is that of this very policy. */
static int is_ours(const uint8_t *header, const uint8_t *end) {
    Text id = {header, end}, state = {header, end};
    char found[sizeof ${NAME}_POLICY_ID];
    if (!find(&id, "\"policy_id\":") || !take_string(&id, found, (int)sizeof found)) return 0;
    FOR_EACH((int)sizeof found) if (found[i] != ${NAME}_POLICY_ID[i]) return 0;
    return find(&state, "\"state\":") && take(&state, state_shapes);
}

int ${name}_restore(Agent *agent, const uint8_t *bytes, size_t size) {
    uint8_t digest[DIGEST];
    if (!agent || !bytes) return ${NAME}_BAD_ARGUMENT;
    if (size < PREFIX + DIGEST || little_endian(bytes, 4) != MAGIC) return ${NAME}_BAD_SNAPSHOT;
    if (little_endian(bytes + 4, 4) != SNAPSHOT_VERSION) return ${NAME}_SNAPSHOT_VERSION;
    sha256(bytes, size - DIGEST, digest);
    FOR_EACH(DIGEST) if (digest[i] != (bytes + size - DIGEST)[i]) return ${NAME}_BAD_SNAPSHOT;
    if (little_endian(bytes + 8, 4) > size - PREFIX - DIGEST) return ${NAME}_BAD_SNAPSHOT;
    if (little_endian(bytes + 8, 4) + RECORD > size - PREFIX - DIGEST) return ${NAME}_SEVERAL_AGENTS;

    const uint8_t *record = bytes + PREFIX + little_endian(bytes + 8, 4), *state = record + RECORD;
    const size_t state_bytes = (size_t)(bytes + size - DIGEST - state);
    Text ids = {bytes + PREFIX, record};
    char name[NAME_BYTES];
    if (!find(&ids, "\"ids\":") || !take(&ids, "[")) return ${NAME}_BAD_SNAPSHOT;
    const int is_named = peek(&ids) == '"';
    if (is_named && !(take_string(&ids, name, NAME_BYTES) && name_length(name))) return ${NAME}_BAD_ARGUMENT;
    const uint64_t id = is_named ? 0 : take_number(&ids), seed = little_endian(record, 8), t = little_endian(record + 8, 8);
    if (peek(&ids) == ',') return ${NAME}_SEVERAL_AGENTS;
    if (peek(&ids) != ']' || (seed | id | t) >> 53 || state_bytes % 4) return ${NAME}_BAD_SNAPSHOT;

    int is_running = 0; /* Between episodes, an agent of any policy can go on under this one. */
    for (size_t at = 0; at < state_bytes; at += 4) {
        const float value = to_float((uint32_t)little_endian(state + at, 4));
        if (!is_finite(value)) return ${NAME}_BAD_SNAPSHOT;
        is_running |= to_bits(value) << 1 != 0;
    }
    const int is_kept = state_bytes == 4 * STATE_FLOATS && is_ours(bytes + PREFIX, record);
    if (is_running && !is_kept) return ${NAME}_OTHER_POLICY;
    const float temperature = read_setting(record + 16, DEFAULT_TEMPERATURE);
    const float epsilon = read_setting(record + 24, DEFAULT_EPSILON);
    if (!are_valid(temperature, epsilon)) return ${NAME}_BAD_SAMPLING;

    if (is_named) ${name}_init_named(agent, seed, name);
    else ${name}_init(agent, seed, id);
    agent->t = t;
    agent->temperature = temperature;
    agent->epsilon = epsilon;
    if (is_kept) FOR_EACH(STATE_FLOATS) STATE_OF(agent)[i] = to_float((uint32_t)little_endian(state + 4 * i, 4));
    return ${NAME}_OK;
}
