// Allocates, formats and sorts, through the standard library's own frames.
use std::collections::BTreeMap;

fn main() {
    let mut seen = BTreeMap::new();
    for round in 0..400u64 {
        let mut words: Vec<_> = (0..2000).map(|n| format!("{:x}", n * round * 7919 % 4093)).collect();
        words.sort();
        for word in words {
            *seen.entry(word).or_insert(0u64) += 1;
        }
    }
    std::hint::black_box(seen);
}
