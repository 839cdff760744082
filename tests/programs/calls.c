/* Reaches one busy function by several paths, one of them recursive and one inlined. */
#define CALLED __attribute__((noipa))

static volatile unsigned long sink;

CALLED void tick(void) { sink++; }

CALLED void spin(long rounds) {
    for (long i = 0; i < rounds; i++) sink = sink * 3 + i;
    tick(); /* A leaf would have no frame. */
}

CALLED void descend(int depth) {
    spin(3000000);
    if (depth) descend(depth - 1);
    tick();
}

static inline __attribute__((always_inline)) void wrapper(void) {
    spin(12000000);
    tick();
}

CALLED void outer(void) {
    wrapper();
    descend(2);
    tick();
}

int main(void) {
    outer();
    descend(4);
    return 0;
}
