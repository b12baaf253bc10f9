/* x86-64 with AMX: avx512.h, and the matrix unit that matrix_unit.h drives. */
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#include "avx512.h"

#define MATRIX_UNIT

/* Linux lends the unit only to a process that asks, and a sandbox may refuse. */
static int has_matrix_unit;
__attribute__((constructor)) static void ask_for_the_matrix_unit(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    has_matrix_unit = !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
