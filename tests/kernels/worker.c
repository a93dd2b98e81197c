/* Runs the kernels for another process. See worker.py, which writes the jobs that this reads. */
#include <omp.h>
#include <stdio.h>

#if defined(ONLY_LINEAR) /* which builds faster */
#include "linear.h"
#undef EACH_KERNEL
#define EACH_KERNEL(DO) DO(linear, linear)
#else
#include "variant.c"
#endif

/* This process has no torch, so it links the compiler's runtime. */
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned), GOMP_barrier(void);
struct openmp openmp = {GOMP_parallel, GOMP_barrier, omp_get_thread_num, omp_get_num_threads};

#define MEMBER(name, type) struct type name;
#define RUN(name, type) if (kernel == next++) status = name(&job.name, threads);

enum { TABLE = -2 }; /* the matrices of a grouped product, whose fields follow the job's */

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
        union { count fields[256]; EACH_KERNEL(MEMBER) } job;
        char *buffers[64];
        count sizes[64];
        const count kernel = number(), threads = number(), buffer_count = number(), field_count = number(), table_size = number();
        for (count i = 0; i < buffer_count; i++) {
            sizes[i] = number();
            take(buffers[i] = malloc(sizes[i]), sizes[i]); /* no slack, so that a sanitizer sees the edge */
        }
        count *table = malloc(table_size * sizeof(count));
        for (count i = 0; i < field_count + table_size; i++) {
            const count buffer = number(), base = buffer == TABLE ? (count)table : buffer < 0 ? 0 : (count)buffers[buffer];
            *(i < field_count ? job.fields + i : table + i - field_count) = base + number();
        }
        int status = -1, next = 0;
        EACH_KERNEL(RUN)
        if (status) return 1;
        free(table);
        for (count i = 0; i < buffer_count; i++) {
            fwrite(buffers[i], 1, sizes[i], stdout);
            free(buffers[i]);
        }
        fflush(stdout);
    }
}
