/* Gives the pool seeded steps that only count their tiles, and pauses, swaps and drops them. test_sanitizers.py runs it. */
#include "pool.c"

#include <assert.h>

enum { PHASES = 12, MOST_TILES = 70, STEPS = 3 };

typedef struct {
    Run run;
    int tiles[PHASES], runs[PHASES][MOST_TILES];
} Counted;

static int count_tiles(const void *step, int phase) { return ((const Counted *)step)->tiles[phase]; }

static void check_ended(const Counted *step, int phases) {
    for (int phase = 0; phase < phases; phase++)
        for (int tile = 0; tile < MOST_TILES; tile++) assert(step->runs[phase][tile] == (tile < step->tiles[phase]));
}

static void run_tile(const void *step, int phase, int tile) {
    check_ended(step, phase);
    ((Counted *)step)->runs[phase][tile]++;
}

/* On the heap, so that a thread which looks at a step that has stopped is caught. */
static Counted *new_step(void) {
    Counted *step = calloc(1, sizeof *step);
    step->run = (Run){count_tiles, run_tile, step, rand() % (PHASES + 1), -1};
    for (int phase = 0; phase < PHASES; phase++) step->tiles[phase] = rand() % (rand() % 2 ? 3 : MOST_TILES + 1);
    return step;
}

int main(int count, char **arguments) {
    const int stopped_fd = eventfd(0, 0), threads[] = {1, 2, 3, 7, MAX_THREADS};
    assert(count == 2 && !pool_open(0, stopped_fd) && !pool_open(MAX_THREADS + 1, stopped_fd));
    for (int i = 0; i < 5; i++) {
        Pool *pool = pool_open(threads[i], stopped_fd);
        Counted *steps[STEPS];
        for (int s = 0; s < STEPS; s++) steps[s] = new_step();
        for (int turns = atoi(arguments[1]) / threads[i] + 1; turns--;) {
            Counted **step = steps + rand() % STEPS;
            const int pauses = rand() % 3, wait_us = rand() % 300, drops = rand() % 8 == 0;
            pool_submit(pool, &(*step)->run);
            if (pauses > 1) usleep(wait_us);
            if (pauses) pool_pause(pool);
            eventfd_t stops;
            assert(!eventfd_read(stopped_fd, &stops) && stops == 1);
            const int ended = (*step)->run.phase == (*step)->run.phases;
            assert(ended || pauses);
            check_ended(*step, (*step)->run.phase);
            if (ended || drops) free(*step), *step = new_step();
        }
        pool_submit(pool, &steps[0]->run);
        pool_close(pool); /* in the middle of a step */
        for (int s = 0; s < STEPS; s++) free(steps[s]);
        eventfd_write(stopped_fd, 1), eventfd_read(stopped_fd, &(eventfd_t){0});
    }
}
