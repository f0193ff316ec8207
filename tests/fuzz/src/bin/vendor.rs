//! libFuzzer's entry to [`downstack_fuzz::vendor`].

#![no_main]

use downstack_fuzz::{vendor, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(vendor::seeds()), |input: &[u8]| {
    vendor::run(input);
});
