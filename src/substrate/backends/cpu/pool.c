/* The thread pool. It runs one step at a time, phase by phase, and knows nothing of what a tile computes.
 *
 * A phase's tiles are dealt out as one range for each thread, so that each streams through neighbouring weights.
 * A thread that runs out takes tiles from the far end of another's range, which it finds in a bitmap of those that are
 * not empty. Whoever settles the last tile opens the next phase. So threads wait for tiles, never for each other: one
 * that is descheduled with empty hands delays nobody. A thread looks at the step only while it holds a tile, when the
 * step cannot end. */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define OWN_LINE _Alignas(128) /* processors fetch cache lines in pairs */

enum {
    MAX_THREADS = 256,
    SPIN_NS = 200000,       /* longer than most tiles, since waking a sleeper costs tens of microseconds */
    STACK_BYTES = 64 << 20, /* kernels keep whole rows on the stack; only what they touch is resident */
    NICENESS = 5,
};

/* Tiles [next, end). */
typedef struct {
    _Alignas(8) int32_t next;
    int32_t end;
} Range;

/* A step's progress. It belongs to the step, so others can run while it is paused. abi.py mirrors it. */
typedef struct {
    int (*count_tiles)(const void *step, int phase); /* called once for each phase, while no tile runs */
    void (*run_tile)(const void *step, int phase, int tile);
    const void *step;
    int32_t phases, phase; /* starts at -1; the step has ended when it reaches `phases` */
    int64_t busy_ns;
    int64_t *opened_ns;      /* for a profile: when each phase opened, and then when the last one ended; or NULL */
    Range left[MAX_THREADS]; /* tiles of `phase` that a pause set aside */
} Run;

typedef struct Pool Pool;

typedef struct {
    OWN_LINE _Atomic Range range;
    Pool *pool;
    pthread_t id;
} Thread;

struct Pool {
    int count, stopped_fd;
    Run *run;
    int64_t started_ns;
    atomic_int pausing, closing, running;
    OWN_LINE atomic_int unsettled;
    OWN_LINE _Atomic uint64_t stocked[MAX_THREADS / 64]; /* a bit for each thread whose range may have tiles */
    OWN_LINE atomic_uint openings; /* the futex that idle threads sleep on */
    atomic_int sleepers;
    Thread threads[MAX_THREADS];
};

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ll + t.tv_nsec;
}

static void wake_threads(Pool *pool) {
    pool->openings++;
    if (pool->sleepers) syscall(SYS_futex, &pool->openings, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* Between steps the event loop needs a core, so threads spin only within one. */
static void await_opening(Pool *pool, unsigned seen) {
    const int64_t give_up_ns = now_ns() + SPIN_NS;
    while (pool->running && now_ns() < give_up_ns)
        for (int i = 0; i < 32; i++) {
            if (pool->openings != seen) return;
#ifdef __x86_64__
            __builtin_ia32_pause();
#elif defined __aarch64__
            __asm__ volatile("yield");
#endif
        }
    pool->sleepers++;
    syscall(SYS_futex, &pool->openings, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    pool->sleepers--;
}

/* Opens what a pause left, or else the next phase that has tiles; or reports that the step has stopped. */
static void advance(Pool *pool, int me) {
    Run *run = pool->run;
    const int threads = pool->count;
    int tiles = 0;
    for (int t = 0; t < threads; t++) tiles += run->left[t].end - run->left[t].next;
    while (!tiles && ++run->phase < run->phases) {
        if (run->opened_ns) run->opened_ns[run->phase] = now_ns();
        tiles = run->count_tiles(run->step, run->phase);
        if (tiles == 1 && me >= 0 && !pool->pausing) { /* not worth telling the others */
            run->run_tile(run->step, run->phase, 0);
            tiles = 0;
        }
        for (int t = 0; t < threads; t++)
            run->left[t] = (Range){(int64_t)tiles * t / threads, (int64_t)tiles * (t + 1) / threads};
    }
    if (!tiles || pool->pausing) {
        const int64_t stopped_ns = now_ns();
        run->busy_ns += stopped_ns - pool->started_ns;
        if (run->opened_ns) run->opened_ns[run->phases] = stopped_ns;
        pool->running = 0;
        eventfd_write(pool->stopped_fd, 1);
        return;
    }
    /* Once the last tile is out, the phase may end at any moment: `run` is not touched again, nor an empty range. */
    Range ranges[MAX_THREADS];
    memcpy(ranges, run->left, threads * sizeof(Range));
    memset(run->left, 0, threads * sizeof(Range));
    pool->unsettled = tiles;
    uint64_t stocked[MAX_THREADS / 64] = {0};
    for (int t = 0; t < threads; t++) stocked[t / 64] |= (uint64_t)(ranges[t].next < ranges[t].end) << t % 64;
    for (int word = 0; word * 64 < threads; word++) pool->stocked[word] = stocked[word];
    for (int t = 0; t < threads; t++) /* without a fence each, which would make them wait for one another */
        if (ranges[t].next < ranges[t].end)
            atomic_store_explicit(&pool->threads[t].range, ranges[t], memory_order_release);
    wake_threads(pool);
}

/* Runs a range's tiles until none is left, or sets them aside if a pause is asked for. Returns how many it took. */
static int drain(Pool *pool, int owner, int from_front) {
    _Atomic Range *shared = &pool->threads[owner].range;
    int taken = 0;
    for (Range range = *shared; range.next < range.end; range = *shared) {
        const int pausing = pool->pausing;
        Range rest = pausing ? (Range){0, 0} : (Range){range.next + from_front, range.end - !from_front};
        if (!atomic_compare_exchange_weak(shared, &range, rest)) continue;
        if (rest.next == rest.end) pool->stocked[owner / 64] &= ~(1ull << owner % 64);
        Run *run = pool->run;
        if (pausing) run->left[owner] = range;
        else run->run_tile(run->step, run->phase, from_front ? range.next : rest.end);
        taken += pausing ? range.end - range.next : 1;
    }
    return taken;
}

/* The first thread from `from` on whose range may have tiles; or one past the last. */
static int next_stocked(Pool *pool, int from) {
    for (; from < pool->count; from = (from / 64 + 1) * 64) {
        const uint64_t bits = pool->stocked[from / 64] >> from % 64;
        if (bits) return from + __builtin_ctzll(bits);
    }
    return pool->count;
}

static void *work(void *argument) {
    Thread *thread = argument;
    Pool *pool = thread->pool;
    const int me = thread - pool->threads;
    pthread_setname_np(pthread_self(), "substrate-pool");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + NICENESS); /* on Linux, for this thread alone */
    for (unsigned seen = pool->openings; !pool->closing; seen = pool->openings) {
        int taken = drain(pool, me, 1);
        for (int t = me; (t = next_stocked(pool, t + 1)) < pool->count;) taken += drain(pool, t, 0);
        for (int t = -1; (t = next_stocked(pool, t + 1)) < me;) taken += drain(pool, t, 0);
        if (taken && atomic_fetch_sub(&pool->unsettled, taken) == taken) advance(pool, me);
        else await_opening(pool, seen);
    }
    return NULL;
}

static void close_pool(Pool *pool, int started) {
    pool->pausing = pool->closing = 1;
    wake_threads(pool);
    for (int t = 0; t < started; t++) pthread_join(pool->threads[t].id, NULL);
    free(pool);
}

/* `stopped_fd` is an eventfd, written each time a step ends or pauses. Returns NULL if the threads cannot start. */
EXPORT Pool *pool_open(int count, int stopped_fd) {
    Pool *pool = count >= 1 && count <= MAX_THREADS ? aligned_alloc(_Alignof(Pool), sizeof(Pool)) : NULL;
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pool->count = count, pool->stopped_fd = stopped_fd;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 0;
    for (; started < count; started++) {
        pool->threads[started].pool = pool;
        if (pthread_create(&pool->threads[started].id, &attributes, work, pool->threads + started)) break;
    }
    pthread_attr_destroy(&attributes);
    if (started == count) return pool;
    close_pool(pool, started);
    return NULL;
}

/* A thread that stays on one core keeps its caches. One that may not go there runs where it did. */
EXPORT void pool_pin(Pool *pool, int thread, int core) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    pthread_setaffinity_np(pool->threads[thread].id, sizeof cores, &cores);
}

/* Starts or resumes a step, and returns at once. The one before must have stopped. */
EXPORT void pool_submit(Pool *pool, Run *run) {
    pool->run = run, pool->started_ns = now_ns();
    pool->pausing = 0, pool->running = 1;
    advance(pool, -1);
}

EXPORT void pool_pause(Pool *pool) { pool->pausing = 1; }

EXPORT void pool_close(Pool *pool) { close_pool(pool, pool->count); }
