//! Criterion benchmarks, in `benches/`. Run them with `cargo bench --package downstack-benches`.
