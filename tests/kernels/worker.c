/* Runs the kernels for another process. See worker.py, which writes the jobs that this reads. */
#include <stdio.h>

#if defined(ONLY_LINEAR) /* which builds faster */
#include "linear.h"
#else
#include "variant.c"
#endif

static void take(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

static count number(void) {
    count value;
    take(&value, sizeof value);
    return value;
}

int main(void) {
    for (;;) {
        union { count fields[128]; struct linear linear; struct rowwise rowwise; struct attention attention;
                struct dense dense; struct move move; struct grouped grouped; struct probe probe; } job;
        char *buffers[64];
        count sizes[64];
        const count kernel = number(), threads = number(), buffer_count = number(), field_count = number();
        for (count i = 0; i < buffer_count; i++) {
            sizes[i] = number();
            take(buffers[i] = malloc(sizes[i]), sizes[i]); /* no slack, so that a sanitizer sees the edge */
        }
        for (count i = 0; i < field_count; i++) {
            const count buffer = number();
            job.fields[i] = number() + (buffer < 0 ? 0 : (count)buffers[buffer]);
        }
        int status = -1;
        switch (kernel) {
        case 0: status = linear(&job.linear, threads); break;
#if !defined(ONLY_LINEAR)
        case 1: status = rms_norm(&job.rowwise, threads); break;
        case 2: status = silu(&job.rowwise, threads); break;
        case 3: status = attend(&job.attention, threads); break;
        case 4: status = dense(&job.dense, threads); break;
        case 5: status = move(&job.move, threads); break;
        case 6: status = sum_groups(&job.grouped, threads); break;
        case 7: status = shift_groups(&job.grouped, threads); break;
        case 8: status = probe(&job.probe, threads); break;
#endif
        }
        if (status) return 1;
        for (count i = 0; i < buffer_count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(buffers[i]);
        }
        fflush(stdout);
    }
}
