// Iterator adaptors, which rustc inlines many levels deep.
use std::collections::BTreeMap;

fn main() {
    let mut seen = BTreeMap::new();
    for word in std::env::args().flat_map(|a| a.bytes().map(u32::from).collect::<Vec<_>>()) {
        *seen.entry(word).or_insert(0u64) += 1;
    }
    let mut counts: Vec<_> = seen.into_iter().filter(|pair| pair.1 > 1).collect();
    counts.sort_by_key(|pair| pair.1);
    println!("{counts:?}");
}
