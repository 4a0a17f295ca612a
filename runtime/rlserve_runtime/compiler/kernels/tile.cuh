/* A block of threads runs a complete step for a tile of ROWS agents. This file reads and writes their data.
 *
 * A row's values are stored in slots. Slot s of row r is slots[s * STRIDE + r], so a thread reads four rows at once.
 * The slots are in shared memory or, where they do not fit, in a workspace that lasts over several launches.
 */

/* An array's element type, or what replaces the array. cuda.py has the same list. */
enum Kind { FLOAT32, FLOAT64, FLOAT16, BOOL, UINT8, INT8, INT16, INT32, INT64, NUMBER, DRAWN, ABSENT };

/* A C-contiguous array, with a row for each acting agent. For a NUMBER, `data` is the bits of one float. */
struct Port {
    char *data;
    uint64_t kind;
};

/* State has two places for each agent, `place` and `place ^ 1`. A step reads one and writes the other. */
struct Agent {
    uint64_t key, t;
    uint32_t place, is_fresh;
};

/* The kernel's one parameter. */
struct Call {
    const Agent *agents;
    uint64_t steps;     /* The steps that all agents have made since `agents` was written. */
    uint64_t first_row; /* The first row of this launch. */
    uint64_t rows;      /* The number of rows in the batch. */
    uint32_t *flags;
    float *workspace;
    Port reset, ports[PORTS];
    const float *weights[WEIGHTS];
};

struct Row {
    uint64_t noise_key;
    uint32_t place, is_fresh;
};

struct Tile {
    Row *rows;
    float *slabs, *slots;
    uint64_t first_row;
    /* The number of real rows. Later rows repeat the last one, so they set no new flag. They are not stored. */
    int live;
    int side;       /* Which of the two slabs is filled next. */
    uint32_t flags; /* This thread's error flags. */

    INLINE float &at(int slot, int r) const { return slots[slot * STRIDE + r]; }
    INLINE uint64_t row(int r) const { return first_row + (r < live ? r : live - 1); }
};

/* Visits each element i below `size` of each row r. Neighbouring threads take `together` elements of one row. */
#define FOR_EACH(size, together) \
    for (uint32_t first = 0; first < ((size) + (together) - 1) / (together) * (together) * ROWS; first += THREADS) \
        if (const int i = element_of<together>(first + threadIdx.x), r = (first + threadIdx.x) / (together) % ROWS; \
            ((size) % (together) == 0 && (size) * ROWS % THREADS == 0) || i < (size))

template <int TOGETHER> INLINE int element_of(uint32_t place) {
    return place / (TOGETHER * ROWS) * TOGETHER + place % TOGETHER;
}

INLINE float read_as_float(Port port, uint64_t index) {
    switch ((uint32_t)port.kind) {
    case FLOAT32: return ((const float *)port.data)[index];
    case FLOAT64: return (float)((const double *)port.data)[index];
    case BOOL: return ((const uint8_t *)port.data)[index] != 0;
    case UINT8: return ((const uint8_t *)port.data)[index];
    case INT8: return ((const int8_t *)port.data)[index];
    case INT32: return (float)((const int32_t *)port.data)[index];
    case INT64: return (float)((const int64_t *)port.data)[index];
    case NUMBER: return from_bits((uint32_t)(uint64_t)port.data);
    }
    return 0;
}

INLINE Tile begin(const Call &call) {
    extern __shared__ float4 shared_memory[];
    Tile tile;
    tile.rows = (Row *)shared_memory;
    tile.slabs = (float *)(tile.rows + ROWS);
    tile.slots = IS_SPLIT ? call.workspace + (uint64_t)blockIdx.x * SLOTS * STRIDE : tile.slabs + 2 * SLAB;
    tile.first_row = call.first_row + (uint64_t)blockIdx.x * ROWS;
    tile.live = call.rows - tile.first_row < ROWS ? (int)(call.rows - tile.first_row) : ROWS;
    tile.side = 0, tile.flags = 0;
    return tile;
}

/* Fills `tile.rows`. The last threads do this, because the first threads have the most inputs to load. */
INLINE void load_agents(Tile &tile, const Call &call) {
    const int r = THREADS - 1 - threadIdx.x;
    if (r >= ROWS) return;
    const Agent agent = call.agents[tile.row(r)];
    const float reset = read_as_float(call.reset, tile.row(r));
    if (reset != 0 && reset != 1) tile.flags |= BAD_INPUT;
    const bool is_fresh = reset != 0 || (agent.is_fresh && call.steps == 0);
    tile.rows[r] = {draw(agent.key, agent.t + call.steps), agent.place ^ (uint32_t)(call.steps & 1), is_fresh};
}

INLINE void finish(const Tile &tile, const Call &call) {
    if (tile.flags) atomicOr(call.flags, tile.flags);
}

template <int SIZE, int TOGETHER> INLINE void load_input(const Tile &tile, int slot, Port port) {
    if (port.kind == FLOAT32) {
#pragma unroll 8
        FOR_EACH(SIZE, TOGETHER) tile.at(slot + i, r) = __ldg((const float *)port.data + tile.row(r) * SIZE + i);
    } else if (SIZE >= 256 && port.kind == UINT8) {
#pragma unroll 8
        FOR_EACH(SIZE, TOGETHER) tile.at(slot + i, r) = ((const uint8_t *)port.data)[tile.row(r) * SIZE + i];
    } else {
#pragma unroll 1
        FOR_EACH(SIZE, TOGETHER) tile.at(slot + i, r) = read_as_float(port, tile.row(r) * SIZE + i);
    }
}

/* Draws the noise, or loads it when a replay of the reference trajectory supplies it. */
template <int SIZE> INLINE void load_noise(const Tile &tile, int slot, Port port) {
#pragma unroll 1
    FOR_EACH(SIZE, 1) {
        const float *given = (const float *)port.data;
        tile.at(slot + i, r) = port.kind == DRAWN ? uniform(tile.rows[r].noise_key, i) : given[tile.row(r) * SIZE + i];
    }
}

template <int SIZE, int TOGETHER> INLINE void load_state(const Tile &tile, int slot, Port port) {
#pragma unroll 8
    FOR_EACH(SIZE, TOGETHER) {
        const float *state = (const float *)port.data + (uint64_t)tile.rows[r].place * SIZE;
        tile.at(slot + i, r) = tile.rows[r].is_fresh ? 0.f : __ldg(state + i);
    }
}

template <int SIZE> INLINE void store_state(const Tile &tile, Port port, int r, int i, float x) {
    if (r < tile.live) ((float *)port.data)[(uint64_t)(tile.rows[r].place ^ 1) * SIZE + i] = x;
}

template <int SIZE> INLINE void store_float(const Tile &tile, Port port, int r, int i, float x) {
    if (r < tile.live) ((float *)port.data)[(tile.first_row + r) * SIZE + i] = x;
}

/* Rounds to the nearest, and ties to even: adding a power of two leaves just the eleven bits that a half has. */
INLINE uint16_t half_bits(float x) {
    const float size = at_most(65536.f, v_abs(x));
    const uint32_t exponent = bits_of(at_least(0x1p-14f, size)) >> 23;
    const uint32_t significand = bits_of(size + from_bits((exponent + 13) << 23)) & 0xfff;
    return (uint16_t)((bits_of(x) >> 16 & 0x8000) | (((exponent - 113) << 10) + significand));
}

/* Stores a result in the caller's dtype. A step with a result that is not finite is discarded. */
template <int SIZE> INLINE void store_result(const Tile &tile, Port port, int r, int i, float x) {
    const uint64_t index = (tile.first_row + r) * SIZE + i;
    const int64_t whole = v_abs(x) < 0x1p63f ? (int64_t)x : 0;
    if (r >= tile.live) return;
    switch ((uint32_t)port.kind) {
    case FLOAT32: ((float *)port.data)[index] = x; break;
    case FLOAT64: ((double *)port.data)[index] = x; break;
    case FLOAT16: ((uint16_t *)port.data)[index] = half_bits(x); break;
    case INT64: ((int64_t *)port.data)[index] = whole; break;
    case INT32: ((uint32_t *)port.data)[index] = (uint32_t)whole; break;
    case INT16: ((uint16_t *)port.data)[index] = (uint16_t)whole; break;
    default: ((uint8_t *)port.data)[index] = (uint8_t)whole;
    }
}
