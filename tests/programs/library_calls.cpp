// Spends its time in inlined containers and algorithms.
#include <algorithm>
#include <cstdio>
#include <unordered_map>
#include <vector>

static long count_distinct(const std::vector<unsigned long> &values) {
    std::unordered_map<unsigned long, int> counts;
    for (auto value : values)
        counts[value % 5000]++; // hot
    return counts.size();
}

int main(int argc, char **) {
    std::vector<unsigned long> values;
    for (unsigned long index = 0; index < argc * 100000ul; index++)
        values.push_back(index * 0x9e3779b97f4a7c15);
    std::sort(values.begin(), values.end(), [](auto a, auto b) { return a % 1003 < b % 1003; });
    printf("%ld\n", count_distinct(values));
}
