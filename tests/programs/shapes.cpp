// Spends its time in a template's member and in two overloads.
static volatile unsigned long sink;

namespace shapes {
template <typename T, int N> struct Grid {
    __attribute__((noinline)) void fill(T value) const {
        for (int i = 0; i < N; i++) sink = sink * 3 + value;
    }
};
__attribute__((noinline)) void scale(int by) {
    for (int i = 0; i < 10000000; i++) sink = sink * by;
}
__attribute__((noinline)) void scale(long by, char plus) {
    for (int i = 0; i < 10000000; i++) sink = sink * by + plus;
}
}  // namespace shapes

int main(int count, char **) {
    shapes::Grid<int, 10000000>().fill(count);
    shapes::scale(count);
    shapes::scale(count, 'a');
}
