// A pool of threads that claim tasks from one counter.
//
// The caller waits for tasks, never for threads. So when the router or a neighbour takes a core, the other threads do
// that core's share, where OpenMP would stand at every barrier until the missing thread is back.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "operands.h"

#define SPINS_PER_YIELD 64
#define SPINS_BEFORE_SLEEP 8192  // some hundreds of microseconds, which bridges the gaps within a step
#define FETCH_BYTES 2048         // between an idle thread's looks for work

static struct {
    _Alignas(64) _Atomic int64_t unclaimed;
    _Alignas(64) _Atomic int64_t unfinished;
    _Alignas(64) _Atomic uintptr_t fetch_next, fetch_end;
    _Alignas(64) Task task;
    const void *context;
    int64_t count;
    _Atomic int64_t threads, sleepers;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
} pool = {.threads = 1, .caller = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

static void relax(int64_t spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// Runs of tasks shrink as the job nears its end: long ones stream memory well, and short ones even out the finish.
static void work(void) {
    for (int64_t left; (left = pool.unclaimed) > 0;) {
        int64_t run = CEIL_DIV(left, 2 * pool.threads);
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - run)) continue;
        // The job is read only now: it cannot end, and be replaced, while we hold some of its tasks.
        for (int64_t i = pool.count - left, end = i + run; i < end; i++) pool.task(pool.context, i);
        pool.unfinished -= run;
    }
}

void fetch_when_idle(const char *from, int64_t bytes) {
    pool.fetch_end = 0;
    pool.fetch_next = (uintptr_t)from;
    pool.fetch_end = (uintptr_t)from + bytes;
}

static void fetch_until_work_comes(void) {
    while (pool.unclaimed == 0 && pool.fetch_next < pool.fetch_end) {
        const char *from = (const char *)atomic_fetch_add(&pool.fetch_next, FETCH_BYTES);
        for (int at = 0; at < FETCH_BYTES; at += 64) __builtin_prefetch(from + at, 0, 2);
    }
}

static void *worker(void *unused) {
    for (;; work()) {
        fetch_until_work_comes();
        for (int64_t spins = 1; pool.unclaimed == 0 && spins < SPINS_BEFORE_SLEEP; spins++) relax(spins);
        if (pool.unclaimed > 0) continue;
        pthread_mutex_lock(&pool.sleep);
        pool.sleepers++;
        if (pool.unclaimed == 0) pthread_cond_wait(&pool.wake, &pool.sleep);
        pool.sleepers--;
        pthread_mutex_unlock(&pool.sleep);
    }
    return unused;
}

void parallel_for(int64_t count, Task task, const void *context) {
    if (count <= 1 || pool.threads == 1) {
        for (int64_t i = 0; i < count; i++) task(context, i);
        return;
    }
    pthread_mutex_lock(&pool.caller);
    pool.task = task, pool.context = context, pool.count = count;
    pool.unfinished = count;
    pool.unclaimed = count;
    if (pool.sleepers > 0) {
        pthread_mutex_lock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep);
    }
    work();
    for (int64_t spins = 1; pool.unfinished > 0; spins++) relax(spins);
    pthread_mutex_unlock(&pool.caller);
}

int64_t thread_count(void) { return pool.threads; }

// Grow the pool to this many threads, the caller's included.
void plait_start_threads(int64_t threads) {
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    for (pthread_t thread; pool.threads < threads && pthread_create(&thread, &settings, worker, NULL) == 0;)
        pool.threads++;
    pthread_attr_destroy(&settings);
}
