// Spends its time in inlined iterators, Vec and HashMap.
use std::collections::HashMap;

fn count_distinct(values: &[u64]) -> usize {
    let mut counts: HashMap<u64, u32> = HashMap::new();
    for value in values {
        *counts.entry(value % 5000).or_insert(0) += 1; // hot
    }
    counts.len()
}

fn main() {
    let mut values = Vec::new();
    for index in 0..std::env::args().count() as u64 * 100_000 {
        values.push(index.wrapping_mul(0x9e3779b97f4a7c15));
    }
    let sum: u64 = values.iter().filter(|v| **v % 3 != 0).map(|v| v >> 32).sum();
    values.sort_unstable_by_key(|v| v % 100_003);
    println!("{sum} {}", count_distinct(&values));
}
