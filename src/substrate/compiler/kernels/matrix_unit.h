/* The part of matmul.h that runs on AMX.
 *
 * It takes an integer product's rows in bands of 16. It gives the same integers as `add_integers`, and they are scaled
 * and summed in the same order, so a row's result does not depend on which of the two computed it. Its sums of floats
 * have an order of their own, so it takes all rows of a bfloat16 product. */
#pragma once

enum { BAND = 16 };

/* The sizes of the unit's eight registers. Each product sets its own. */
typedef struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
} Shapes;

/* gcc does not know that the unit's loads read memory, and would drop the stores before them. */
INLINE void publish(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

/* A band's products with one group. Registers 0 and 1, or 2 and 3, sum a strip's halves; 4 holds up to 64 inputs of the
 * band, and 6 and 7 their weights. A macro, because gcc's operations are `asm` with the register's number in its text.
 * */
#define DOT_BAND(low, high) \
    do { \
        _tile_zero(low); _tile_zero(high); \
        for (int k = 0; k < m.group; k += 64) { \
            _tile_loadd(4, codes + k, stride); \
            _tile_loadd(6, weights[k / 4], 4 * BLOCK); _tile_dpbsud(low, 4, 6); \
            _tile_loadd(7, weights[k / 4] + 1, 4 * BLOCK); _tile_dpbsud(high, 4, 7); \
        } \
        _tile_stored(low, dots[turn % 2][0], 4 * BLOCK); _tile_stored(high, dots[turn % 2][0] + 1, 4 * BLOCK); \
    } while (0)

INLINE void scale_band(float out[][BLOCK], const ivec dots[][2], const uint8_t *scales, const Rounding *first,
                       int64_t stride) {
    UNROLL for (int r = 0; r < BAND; r++) {
        const Rounding *rounding = (const Rounding *)((const int8_t *)first + r * stride);
        UNROLL for (int j = 0; j < 2; j++) {
            const vec sum = as_floats(dots[r][j] + rounding->start), scale = widen_bf16(scales, j) * rounding->scale;
            store(out[r] + j * HALF_STRIP, multiply_add(sum, scale, load(out[r] + j * HALF_STRIP)));
        }
    }
}

/* A turn is one band and one group. The vector units scale the last turn's sums while the unit makes the next. */
INLINE void multiply_bands(float out[][BLOCK], Matrix m, int strip, const int8_t *x, int bands) {
    const int blocks = m.group / BLOCK, inputs = MIN(m.group, 64);
    const int64_t stride = quantized_bytes(m.depth), turns = m.depth / blocks * bands;
    const Shapes shapes = {{1}, {64, 64, 64, 64, inputs, 0, 64, 64}, {16, 16, 16, 16, 16, 0, inputs / 4, inputs / 4}};
    publish(&shapes);
    _tile_loadconfig(&shapes);
    ivec weights[MAX_GROUP / 4][2], dots[2][BAND][2];
    for (int turn = 0; turn <= turns; turn++) {
        if (turn < turns) {
            const int band = turn % bands, first = turn / bands * blocks, index = strip * m.depth + first;
            for (int b = 0; b < blocks && !band; b++)
                UNROLL for (int i = 0; i < BLOCK / 2; i++)
                    weights[b * BLOCK / 4 + i / 2][i % 2] = load_weights(m, index + b, i / 2, 0, i % 2);
            publish(weights);
            const int8_t *codes = x + band * BAND * stride + first * BLOCK;
            if (turn % 2) DOT_BAND(0, 1);
            else DOT_BAND(2, 3);
        }
        if (!turn) continue;
        const int band = (turn - 1) % bands, first = (turn - 1) / bands * blocks;
        scale_band(out + band * BAND, dots[(turn - 1) % 2], scales_of(m, strip * m.depth + first),
                   roundings_of(x + band * BAND * stride, m.depth) + first, stride);
    }
}

/* The unit multiplies pairs of bfloat16. So an input becomes two that add up to it, within 2⁻¹⁶, and meets its weight
 * twice. */
INLINE vec split(vec x) {
    const uvec high = ((uvec)x + 0x8000) & 0xffff0000u;
    return (vec)(high | (uvec)(x - (vec)high) >> 16);
}

INLINE void stage_twice(ivec out[BLOCK], Matrix m, int64_t block, int high) {
    const ivec order = (LANE_INDEX & 3) * 0x04040404 + high * 0x02020202 + 0x01000100;
    UNROLL for (int k = 0; k < BLOCK; k++) {
        prefetch_after(line_of(m, block, k));
        out[k] = (ivec)_mm512_shuffle_epi8((__m512i)load(line_of(m, block, k)), (__m512i)order);
    }
    publish(out);
}

/* Register 0 sums the last band, which may be short, and takes its inputs from 4. Registers 1 to 3 sum the whole bands
 * before it, from 5. */
#define ADD_SPLIT(band, weights) \
    if (whole >= band) { \
        _tile_loadd(5, from + (band - 1) * BAND * width, 4 * width); _tile_dpbf16ps(band, 5, weights); \
    }
#define ADD_HALF_BLOCK(weights, first) \
    { \
        const float *from = x + b * BLOCK + first; \
        _tile_loadd(weights, staged[b % 3] + first, 64); \
        _tile_loadd(4, from + whole * BAND * width, 4 * width); _tile_dpbf16ps(0, 4, weights); \
        ADD_SPLIT(1, weights) ADD_SPLIT(2, weights) ADD_SPLIT(3, weights) \
    }

/* For rows that have been `split`. It goes over the strip once for each half. */
INLINE void multiply_split(float out[][BLOCK], Matrix m, int strip, const float *x, int rows) {
    const int whole = (rows - 1) / BAND, last = rows - BAND * whole;
    const int64_t width = m.depth * BLOCK;
    const Shapes shapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {last, 16, 16, 16, last, 16, 16, 16}};
    publish(&shapes);
    _tile_loadconfig(&shapes);
    for (int high = 0; high < 2; high++) {
        ivec staged[3][BLOCK];
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
        for (int b = -2; b < m.depth; b++) {
            if (b >= 0) { ADD_HALF_BLOCK(6, 0) ADD_HALF_BLOCK(7, 16) }
            if (b + 2 < m.depth) stage_twice(staged[(b + 2) % 3], m, strip * m.depth + b + 2, high);
        }
        _tile_stored(0, out[whole * BAND] + high * HALF_STRIP, sizeof *out);
        if (whole >= 1) _tile_stored(1, out[0] + high * HALF_STRIP, sizeof *out);
        if (whole >= 2) _tile_stored(2, out[BAND] + high * HALF_STRIP, sizeof *out);
        if (whole >= 3) _tile_stored(3, out[2 * BAND] + high * HALF_STRIP, sizeof *out);
    }
}

/* Computes a strip for the first rows, and returns how many. */
INLINE int multiply_in_the_unit(float out[][BLOCK], Matrix m, int strip, const void *x, int rows) {
    if (m.bits == 16) multiply_split(out, m, strip, x, rows);
    else if (rows >= BAND) multiply_bands(out, m, strip, x, rows / BAND);
    return m.bits == 16 ? rows : rows / BAND * BAND;
}
