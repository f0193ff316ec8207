//! Fuzz targets. Each has `run`, which panics on a bug and says whether its input got all the way
//! through, and `seeds`, which are inputs that do.

pub mod object;
pub mod pdu;
pub mod vendor;

/// Puts `seeds` in the fuzzer's corpus.
pub fn write_seeds(seeds: Vec<Vec<u8>>) {
    let Some(folder) = std::env::var_os("DOWNSTACK_FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.into_iter().enumerate() {
        std::fs::write(std::path::Path::new(&folder).join(format!("seed-{index}")), seed)
            .expect("the corpus is writable");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_gets_all_the_way_through() {
        assert!(object::seeds().iter().all(|seed| object::run(seed)));
        assert!(pdu::seeds().iter().all(|seed| pdu::run(seed)));
        assert!(vendor::seeds().iter().all(|seed| vendor::run(seed)));
    }
}
