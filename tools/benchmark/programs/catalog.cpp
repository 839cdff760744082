// Template-heavy input that keeps the C++ compiler busy.
#include <algorithm>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <unordered_map>
#include <vector>

template <typename Key> struct Catalog {
    std::map<Key, std::vector<std::string>> shelves;
    std::unordered_map<std::string, Key> index;

    void add(Key key, const std::string &title) {
        shelves[key].push_back(title);
        index[title] = key;
    }
    std::string describe() {
        std::ostringstream out;
        for (auto &[key, titles] : shelves) {
            std::stable_sort(titles.begin(), titles.end());
            out << key << ' ' << titles.size() << '\n';
        }
        return out.str();
    }
};

int main() {
    Catalog<int> by_year;
    Catalog<std::string> by_author;
    for (std::string title; std::getline(std::cin, title);) {
        by_year.add(title.size(), title);
        by_author.add(title.substr(0, 3), title);
    }
    std::cout << by_year.describe() << by_author.describe();
}
