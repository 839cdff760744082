// Spends its time beneath each kind of frame that is hard to unwind.
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noinline))
static volatile unsigned long sink;
static volatile sig_atomic_t handled;

KEPT void burn(int rounds) {
    while (rounds--) sink += rounds;
}

// Each part lasts 20 ms of CPU time, however fast or busy the machine is.
#define FOR_A_WHILE for (clock_t end = clock() + CLOCKS_PER_SEC / 50; clock() < end;)

KEPT void work(void) {
    FOR_A_WHILE burn(50000);
}

KEPT void handler(int number) {
    work();
    handled = number;
}

KEPT void interrupted(void) {
    signal(SIGALRM, handler);
    ualarm(1000, 0);
    while (!handled) sink++;
}

KEPT void realigned(int size) {
    volatile char aligned[64] __attribute__((aligned(64)));
    volatile char *varying = alloca(size);
    aligned[0] = varying[0] = 1;
    work();
    sink += aligned[0] + varying[0];
}

KEPT void tells_time(void) {
    struct timespec now;
    FOR_A_WHILE for (int n = 0; n < 2000; n++) clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

KEPT void in_kernel(void) {
    FOR_A_WHILE for (int n = 0; n < 200; n++) sink += getppid();
}

KEPT int compare(const void *a, const void *b) { return strcmp(a, b) > 0 ? 1 : -1; }

KEPT void sorts(void) {
    static char words[500][8];
    FOR_A_WHILE {
        for (int n = 0; n < 500; n++) words[n][0] = rand();
        qsort(words, 500, 8, compare);
    }
}

KEPT void too_large(void) {
    volatile char buffer[20000];
    buffer[0] = 1;
    work();
    sink += buffer[0];
}

KEPT void *threaded(void *argument) {
    work();
    sink++;
    return argument;
}

int main(int count, char **arguments) {
    pthread_t thread;
    interrupted();
    realigned(count * 40);
    tells_time();
    in_kernel();
    sorts();
    too_large();
    pthread_create(&thread, 0, threaded, arguments);
    pthread_join(thread, 0);
    return 0;
}
