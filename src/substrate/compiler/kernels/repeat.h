/* Runs a step of decoding again and again without Python: each sampled token becomes its span's next row.
 *
 * To the pool this is one long step, whose phases are the program's over and over. Every span has one row and one
 * sample request. Each repeat is checked as the first step was, so a token that is -1, or a row past the last page,
 * ends the run. */
#pragma once
#include <sys/eventfd.h>

#include "check.h"

/* What one span needs in order to go on. */
typedef struct {
    const float *uniforms; /* the random number of each repeat */
    const int32_t *ends;   /* the run ends after any of these tokens */
    int32_t *history;      /* the sequence's tokens, with room for those to come */
    int32_t end_count, length;
    int32_t match; /* it also ends once so many last tokens occur earlier too, for prompt lookup to take over; or 0 */
} Feed;

typedef struct {
    Step *step;
    Feed *feeds;
    int32_t repeats;     /* Python may lower it at any time */
    int32_t steps;       /* those that are whole; each has its own sampled tokens, after those of the one before */
    int32_t progress_fd; /* an eventfd, written whenever one is whole and the run goes on; or -1 */
    int32_t has_ended;
} Repeats;

/* Returns whether the span can go on from this token. */
static int take_token(Feed *feed, int32_t token) {
    for (int i = 0; i < feed->end_count; i++)
        if (feed->ends[i] == token) return 0;
    if (!feed->match) return 1;
    feed->history[feed->length++] = token;
    const int last = feed->length - feed->match;
    for (int start = 0; start < last; start++)
        if (feed->history[start + feed->match - 1] == token &&
            !memcmp(feed->history + start, feed->history + last, feed->match * sizeof token))
            return 0;
    return 1;
}

/* Between two steps, when no tile is running. Returns whether there is another. */
static int feed_tokens(Repeats *run, Limits limits) {
    Step *step = run->step;
    const int repeat = __atomic_fetch_add(&run->steps, 1, __ATOMIC_RELEASE);
    if (repeat >= __atomic_load_n(&run->repeats, __ATOMIC_RELAXED)) return 0;
    for (int i = 0; i < step->span_count; i++) {
        if (!take_token(run->feeds + i, step->tokens[i] = step->sampled[i].token)) return 0;
        step->spans[i].position++;
        step->requests[i].uniform = run->feeds[i].uniforms[repeat];
    }
    if (check_step(step, limits)) return 0;
    step->sampled += step->span_count;
    if (run->progress_fd >= 0) eventfd_write(run->progress_fd, 1);
    return 1;
}
