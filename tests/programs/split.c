/* Does the same work in three functions in the ratio 4:2:1, for as many rounds as it is told. */
#include <stdlib.h>

/* Each step waits for the last, so that the time does not depend on where the loop is placed. */
#define WORK(name, steps)                                          \
    __attribute__((noinline)) unsigned long name(unsigned long x) { \
        for (long i = 0; i < steps; i++) x = x * x * x + 1;        \
        return x;                                                  \
    }

WORK(four, 200000)
WORK(two, 100000)
WORK(one, 50000)

int main(int argc, char **argv) {
    volatile unsigned long x = argc;
    for (long rounds = atol(argv[1]); rounds > 0; rounds--) x = one(two(four(x)));
    return 0;
}
