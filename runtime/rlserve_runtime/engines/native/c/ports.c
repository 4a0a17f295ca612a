/* Moves rows between the caller's arrays and a tile's slots, which transposes them and converts their type. */
#include <math.h>
#include <string.h>

#include "run.h"

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

#define FOUR_TIMES(j) _Pragma("GCC unroll 4") for (size_t j = 0; j < 4; j++)

static inline void transpose(Quad q[4]) {
    Quad a = SHUFFLE(q[0], q[1], 0, 4, 1, 5), b = SHUFFLE(q[2], q[3], 0, 4, 1, 5);
    Quad c = SHUFFLE(q[0], q[1], 2, 6, 3, 7), d = SHUFFLE(q[2], q[3], 2, 6, 3, 7);
    q[0] = SHUFFLE(a, b, 0, 1, 4, 5), q[1] = SHUFFLE(a, b, 2, 3, 6, 7);
    q[2] = SHUFFLE(c, d, 0, 1, 4, 5), q[3] = SHUFFLE(c, d, 2, 3, 6, 7);
}

/* A fixed count, so that the compiler uses vectors. */
static inline void widen(float *restrict to, const uint8_t *restrict from) {
    for (int i = 0; i < 16; i++) to[i] = from[i];
}

#define SLOT slots[i * lanes + lane]

#define EACH_ELEMENT(type, from, count, statement) \
    if (lanes == 1) { \
        type *row = (type *)ROW(0); \
        for (size_t i = from, lane = 0; i < width; i++) statement; \
    } else { \
        for (size_t i = from; i < width; i++) \
            _Pragma("GCC unroll 4") for (size_t lane = 0; lane < count; lane++) { \
                type *row = (type *)ROW(lane); \
                statement; \
            } \
    } \
    break

void port_load(const Port *port, const Span *span, float *slots, size_t width) {
    size_t lanes = span->lanes, first = span->first, last = span->rows - 1, done = 0;
    char *rows[MOST_LANES], *data = port->data;
    const int64_t *places = port->places;
    ptrdiff_t stride = port->stride;
    for (size_t lane = 0; lane <= last; lane++)
        rows[lane] = data + stride * (places ? places[first + lane] : (ptrdiff_t)(first + lane));
    for (size_t lane = last + 1; lane < lanes; lane++) rows[lane] = rows[last];
#define ROW(lane) rows[lane]
    switch (port->kind) {
    case FLOAT32:
        if (lanes == 1) {
            memcpy(slots, ROW(0), width * sizeof *slots);
            break;
        }
        done = width / 4 * 4;
        for (size_t lane = 0; lane < lanes; lane += 4) {
            const float *a = (float *)ROW(lane), *b = (float *)ROW(lane + 1);
            const float *c = (float *)ROW(lane + 2), *d = (float *)ROW(lane + 3);
            for (size_t i = 0; i < done; i += 4) {
                Quad q[4] = {*(Quad *)(a + i), *(Quad *)(b + i), *(Quad *)(c + i), *(Quad *)(d + i)};
                transpose(q);
                FOUR_TIMES(j) *(Quad *)(&SLOT + j * lanes) = q[j];
            }
        }
        EACH_ELEMENT(float, done, lanes, SLOT = row[i]);
    case FLOAT64: EACH_ELEMENT(double, 0, lanes, SLOT = (float)row[i]);
    case BOOL: EACH_ELEMENT(uint8_t, 0, lanes, SLOT = row[i] != 0);
    case UINT8:
        for (; lanes == 1 && done + 16 <= width; done += 16) widen(slots + done, (const uint8_t *)ROW(0) + done);
        EACH_ELEMENT(uint8_t, done, lanes, SLOT = row[i]);
    case INT8: EACH_ELEMENT(int8_t, 0, lanes, SLOT = row[i]);
    case INT32: EACH_ELEMENT(int32_t, 0, lanes, SLOT = (float)row[i]);
    case INT64: EACH_ELEMENT(int64_t, 0, lanes, SLOT = (float)row[i]);
    case NOISE: EACH_ELEMENT(uint64_t, 0, lanes, SLOT = uniform(*row, i));
    }
#undef ROW
    for (size_t lane = 0; port->cleared && lane < lanes; lane++)
        if (port->cleared[first + (lane < last ? lane : last)])
            for (size_t i = 0; i < width; i++) SLOT = 0;
}

/* C leaves it undefined to convert a float that is out of an integer's range. */
static inline int64_t whole(float x) { return fabsf(x) < 0x1p63f ? (int64_t)x : INT64_MIN; }

void port_store(const Port *port, const Span *span, const float *slots, size_t width) {
    size_t lanes = span->lanes, count = span->rows, done = 0;
    ptrdiff_t stride = port->stride;
    char *data = port->data + stride * (ptrdiff_t)span->first;
#define ROW(lane) (data + stride * (ptrdiff_t)(lane))
    switch (port->kind) {
    case FLOAT32:
        if (lanes == 1 || (width == 1 && stride == sizeof *slots)) {
            memcpy(data, slots, count * width * sizeof *slots);
            break;
        }
        done = width / 4 * 4;
        for (size_t lane = 0; done && lane < count; lane += 4)
            for (size_t i = 0; i < done; i += 4) {
                Quad q[4];
                FOUR_TIMES(j) q[j] = *(const Quad *)(&SLOT + j * lanes);
                transpose(q);
                FOUR_TIMES(j) if (lane + j < count) *(Quad *)((float *)ROW(lane + j) + i) = q[j];
            }
        EACH_ELEMENT(float, done, count, row[i] = SLOT);
    case FLOAT64: EACH_ELEMENT(double, 0, count, row[i] = SLOT);
    case BOOL: EACH_ELEMENT(uint8_t, 0, count, row[i] = SLOT != 0);
    case UINT8:
    case INT8: EACH_ELEMENT(uint8_t, 0, count, row[i] = (uint8_t)whole(SLOT));
    case INT32: EACH_ELEMENT(uint32_t, 0, count, row[i] = (uint32_t)whole(SLOT));
    case INT64: EACH_ELEMENT(int64_t, 0, count, row[i] = whole(SLOT));
    case NOISE: break;
    }
#undef ROW
}
