/* Runs work on the threads of the OpenMP runtime that PyTorch has loaded.
 *
 * The kernels link no runtime of their own. A second one would spin against PyTorch's threads, and
 * on macOS it aborts the process. So they use no OpenMP pragmas, and call PyTorch's runtime through
 * entry points that GCC's, LLVM's and Intel's all export. */
#pragma once
#include "kernels.h"

/* All NULL if there is no runtime, and then the calling thread does all the work. */
extern struct openmp {
    void (*parallel)(void (*run)(void *), void *data, unsigned threads, unsigned flags); /* GOMP_parallel */
    void (*barrier)(void);                                                               /* GOMP_barrier */
    int (*thread_num)(void), (*num_threads)(void);                                       /* omp_get_... */
} openmp;

/* One thread of a team, which may be smaller than was asked for. */
struct thread {
    int index, team_size;
};

struct region {
    void (*work)(void *context, struct thread);
    void *context;
};

static inline void enter_region(void *data) {
    const struct region *region = data;
    region->work(region->context, (struct thread){openmp.thread_num(), openmp.num_threads()});
}

/* Calls `work` on each of up to `threads` threads, and returns when all have finished. */
static inline void parallel(void work(void *context, struct thread), void *context, int threads) {
    if (threads > 1 && openmp.parallel) openmp.parallel(enter_region, &(struct region){work, context}, threads, 0);
    else work(context, (struct thread){0, 1});
}

/* Waits for the whole team, all of which must call it. */
static inline void barrier(struct thread thread) {
    if (thread.team_size > 1) openmp.barrier();
}

/* Loops `i` over a thread's equal share of 0 to `n`. */
#define EACH_OWN(i, n, thread)                                                                                 \
    for (count i = (n) * (thread).index / (thread).team_size, i##_end = (n) * ((thread).index + 1) / (thread).team_size; \
         i < i##_end; i++)

struct loop {
    void (*body)(const void *context, count i);
    const void *context;
    count n;
};

static inline void run_share(void *context, struct thread thread) {
    const struct loop loop = *(const struct loop *)context;
    EACH_OWN(i, loop.n, thread) loop.body(loop.context, i);
}

/* Calls `body` for each `i` from 0 to `n`, in equal shares on up to `threads` threads. */
static inline void parallel_for(void body(const void *context, count i), const void *context, count n, int threads) {
    parallel(run_share, &(struct loop){body, context, n}, threads);
}
