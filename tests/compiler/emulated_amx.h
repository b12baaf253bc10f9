/* AMX's instructions in plain C, as Intel's manual defines them, for a program that is built for AVX-512. Shapes that
 * the processor would refuse end the process. test_amx.py puts this in the place of amx.h. */
#pragma once
#include <stdlib.h>

#include "avx512.h"

#define MATRIX_UNIT
enum { has_matrix_unit = 1 };

static _Thread_local struct {
    struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } shapes;
    union { uint8_t bytes[64]; int32_t integers[16]; float floats[16]; uint16_t halves[32]; } tiles[8][16];
} unit;

static void configure(const void *shapes) {
    memset(&unit, 0, sizeof unit);
    memcpy(&unit.shapes, shapes, sizeof unit.shapes);
    for (int i = 0; i < 16; i++)
        if (unit.shapes.bytes[i] > 64 || unit.shapes.rows[i] > 16 || !unit.shapes.bytes[i] != !unit.shapes.rows[i])
            abort();
}

static void move(int tile, void *memory, int64_t stride, int stores) {
    if (!unit.shapes.rows[tile]) abort();
    for (int r = 0; r < unit.shapes.rows[tile]; r++) {
        void *row = unit.tiles[tile] + r, *place = (uint8_t *)memory + r * stride;
        memcpy(stores ? place : row, stores ? row : place, unit.shapes.bytes[tile]);
    }
}

static float widened(uint16_t bits) { return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value; }

static void dot(int c, int a, int b, int floats) {
    const uint8_t *rows = unit.shapes.rows;
    const uint16_t *bytes = unit.shapes.bytes;
    if (c == a || c == b || a == b || rows[c] != rows[a] || bytes[c] != bytes[b] || bytes[a] != 4 * rows[b]) abort();
    for (int m = 0; m < rows[c]; m++)
        for (int k = 0; k < rows[b]; k++)
            for (int n = 0; n < bytes[c] / 4; n++)
                for (int i = 0; i < (floats ? 2 : 4); i++)
                    if (floats)
                        unit.tiles[c][m].floats[n] +=
                            widened(unit.tiles[a][m].halves[2 * k + i]) * widened(unit.tiles[b][k].halves[2 * n + i]);
                    else
                        unit.tiles[c][m].integers[n] +=
                            (int8_t)unit.tiles[a][m].bytes[4 * k + i] * unit.tiles[b][k].bytes[4 * n + i];
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig configure
#define _tile_zero(tile) memset(unit.tiles[tile], 0, sizeof unit.tiles[tile])
#define _tile_loadd(tile, from, stride) move(tile, (void *)(from), stride, 0)
#define _tile_stored(tile, to, stride) move(tile, to, stride, 1)
#define _tile_dpbsud(c, a, b) dot(c, a, b, 0)
#define _tile_dpbf16ps(c, a, b) dot(c, a, b, 1)
