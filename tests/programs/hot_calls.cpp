// A hot loop with an inlined call, a call that is not inlined, and a branch that is never taken.
volatile unsigned long result = 1;

namespace hash {
static inline __attribute__((always_inline)) unsigned long scramble(unsigned long value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9 + 1;
    return value ^ value >> 31;
}

__attribute__((noinline)) unsigned long divide(unsigned long value) {
    return value + value / (result | 3);
}
}

int main() {
    for (int i = 0; i < 10000000; i++) {
        result = hash::scramble(result);
        result = hash::divide(result);
        if (result == 12345)
            result = result * result + 7;
    }
}
