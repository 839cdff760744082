// Recursion, virtual calls and exceptions: much of the time goes to libstdc++ and libgcc.
#include <ctime>
#include <map>
#include <stdexcept>
#include <string>

static std::map<std::string, int> seen;

__attribute__((noinline)) int descend(int depth, int round) {
    std::string name = std::to_string(depth * round % 997) + " is a name too long to lie inline";
    seen[name]++;
    if (!depth && round % 8 == 0) throw std::runtime_error(name);
    return depth ? descend(depth - 1, round) + name.size() : 0;
}

int main() {
    for (int round = 0; std::clock() < CLOCKS_PER_SEC / 6; round++) {
        try {
            descend(round % 23, round);
        } catch (const std::exception &error) {
            seen.erase(error.what());
        }
    }
}
