/* Spends its time in three functions, in the ratio 4:2:1, in a parent and in a forked child. */
#include <sys/wait.h>
#include <unistd.h>

#define SPIN(name, rounds)                                 \
    __attribute__((noinline)) void name(void) {            \
        for (long i = 0; i < rounds; i++) sink = sink * 3 + i; \
    }

static volatile unsigned long sink;

SPIN(hot, 16000000)
SPIN(warm, 8000000)
SPIN(cool, 4000000)

int main(void) {
    pid_t child = fork();
    hot();
    warm();
    cool();
    if (child > 0) waitpid(child, 0, 0);
    return 0;
}
