/* The noise of docs/format.md, for every target. */

/* Output `index` of SplitMix64 seeded with `key`. */
INLINE uint64_t draw(uint64_t key, uint64_t index) {
    uint64_t z = key + 0x9E3779B97F4A7C15u * (index + 1);
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

/* One column of a decision's noise. The decision's key is draw(the agent's key, t). */
INLINE float uniform(uint64_t key, uint64_t column) {
    return ((float)(int32_t)(draw(key, column) >> 41) + 0.5f) * 0x1p-23f;
}
