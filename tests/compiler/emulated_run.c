/* Follows a generated program. It runs the tokens on its input through the real pool, AT_ONCE rows at a time, and
 * writes each row's logits. test_neon.py defines the sizes. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    static _Alignas(64) uint8_t scratch[SCRATCH_BYTES], cache[PAGES * PAGE_BYTES];
    static int32_t tokens[AT_ONCE], row_spans[AT_ONCE], pages[PAGES];
    static SampleRequest requests[AT_ONCE];
    static SampledToken sampled[AT_ONCE];
    const uint8_t *weights = mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, open(arguments[1], O_RDONLY), 0);
    for (int i = 0; i < PAGES; i++) pages[i] = PAGES - 1 - i;
    for (int i = 0; i < AT_ONCE; i++) requests[i] = (SampleRequest){.row = i, .given = -1, .alternatives = -1};
    const int stopped = eventfd(0, 0);
    Pool *pool = pool_open(2, stopped);
    for (int position = 0, rows; (rows = fread(tokens, sizeof *tokens, AT_ONCE, stdin)); position += rows) {
        Span span = {.rows = rows, .position = position};
        const Step step = {weights, scratch, cache, &span, tokens, row_spans, pages, requests, NULL, sampled,
                           .span_count = 1, .row_count = rows, .page_count = PAGES, .request_count = rows,
                           .cache_pages = PAGES};
        if (program_check(&step)) return 1;
        Run run = {program_count_tiles, program_run_tile, &step, program_phases, -1};
        pool_submit(pool, &run);
        eventfd_read(stopped, &(eventfd_t){0});
        fwrite(scratch + LOGITS, ROW_BYTES, rows, stdout);
    }
    pool_close(pool);
}
