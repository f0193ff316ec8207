//! libFuzzer's entry to [`downstack_fuzz::object`].

#![no_main]

use downstack_fuzz::{object, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(object::seeds()), |input: &[u8]| {
    object::run(input);
});
