/* Threads that sleep, wait for a mutex and compute. Each prints its name, tid and lifetime in ns.
 *
 * `waits attach` instead has a thread that never wakes and one that wakes often, until stdin ends.
 * `waits exchange ROUNDS WORK` passes a byte between two threads, and prints its elapsed time.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noinline, optimize("no-optimize-sibling-calls")))

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static volatile unsigned long sink;
static long round_count, work_count;
static int pipes[2][2];

static long read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void print_lifetime(const char *name, long start_time) {
    printf("%s %d %ld\n", name, gettid(), read_clock() - start_time);
}

FUNCTION void sleep_for(long microseconds) { usleep(microseconds); }

FUNCTION void *take_mutex(void *start_time) {
    pthread_mutex_lock(&mutex);
    print_lifetime("locker", (long)start_time);
    return NULL;
}

FUNCTION void *compute(void *start_time) {
    while (read_clock() - (long)start_time < 600000000)
        for (int i = 0; i < 10000; i++) sink += i;
    print_lifetime("computer", (long)start_time);
    return NULL;
}

FUNCTION void *sleep_forever(void *unused) {
    for (;;) pause();
}

FUNCTION void *sleep_often(void *unused) {
    for (;;) sleep_for(7000);
}

FUNCTION void *exchange(void *side) {
    char byte = 0;
    for (long round = 0; round < round_count; round++) {
        if (side && read(pipes[0][0], &byte, 1) != 1) abort();
        for (long i = 0; i < work_count; i++) sink += i;
        if (write(pipes[!!side][1], &byte, 1) != 1) abort();
        if (!side && read(pipes[1][0], &byte, 1) != 1) abort();
    }
    return NULL;
}

int main(int argc, char **argv) {
    long start_time = read_clock();
    pthread_t threads[3];
    if (argc > 1 && !strcmp(argv[1], "attach")) {
        pthread_create(threads, NULL, sleep_forever, NULL);
        pthread_setname_np(threads[0], "forever");
        pthread_create(threads + 1, NULL, sleep_often, NULL);
        pthread_setname_np(threads[1], "often");
        puts("ready");
        fflush(stdout);
        while (getchar() != EOF) continue;
    } else if (argc > 3) {
        struct rusage usage;
        round_count = atol(argv[2]), work_count = atol(argv[3]);
        if (pipe(pipes[0]) || pipe(pipes[1])) abort();
        pthread_create(threads, NULL, exchange, "");
        exchange(NULL);
        pthread_join(threads[0], NULL);
        getrusage(RUSAGE_SELF, &usage);
        printf("%ld %ld\n", usage.ru_nvcsw + usage.ru_nivcsw, read_clock() - start_time);
    } else {
        pthread_mutex_lock(&mutex);
        pthread_create(threads, NULL, take_mutex, (void *)read_clock());
        for (int i = 1; i < 3; i++) pthread_create(threads + i, NULL, compute, (void *)read_clock());
        sleep_for(1300000);
        pthread_mutex_unlock(&mutex);
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
        print_lifetime("main", start_time);
    }
    return 0;
}
