/* Loops, calls, a jump table, floats, atomics and vectors, for any architecture, with no library. */
volatile int sink;

__attribute__((noinline)) int leaf(int x) { return x * sink + 0x12345678; }

__attribute__((noinline)) int loops(int count) {
    int sum = 0;
#pragma nounroll
    for (int i = 0; i < count; i++) sum += leaf(i);
    return sum;
}

int straight(int x) { return leaf(x) + leaf(sink); }

void choose(int x) {
    switch (x) {
    case 0: sink = leaf(3); break;
    case 1: sink += 70000; break;
    case 2: sink ^= leaf(x); break;
    case 3: sink <<= 3; break;
    case 4: sink = sink * sink; break;
    case 5: __atomic_fetch_add(&sink, x, __ATOMIC_SEQ_CST); break;
    }
}

void vectors(float *restrict a, const float *b, int *restrict c, const short *d, int count) {
    for (int i = 0; i < count; i++) a[i] = a[i] * 1.5f + b[i];
    for (int i = 0; i < count; i++) c[i] += d[i] > 7 ? d[i] * d[i] : ~c[i] & (d[i] << 2);
}

void _start(void) { sink = loops(sink); }
