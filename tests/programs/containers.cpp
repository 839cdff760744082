// Over 10,000 bytes of code at -O2, nearly all of it inlined from the standard library.
#include <algorithm>
#include <map>
#include <vector>

template <class T> __attribute__((noinline)) long work(int count) {
    std::vector<T> values;
    std::map<T, int> seen;
    for (int i = 0; i < count; i++) values.push_back(T(i * 7919 % 1009));
    std::stable_sort(values.begin(), values.end());
    for (T value : values) seen[value]++;
    std::sort(values.rbegin(), values.rend());
    return seen.size() + long(values[0]);
}

int main(int count, char **) { return work<int>(count) + work<double>(count) == 0; }
