//! libFuzzer's entry to [`downstack_fuzz::pdu`].

#![no_main]

use downstack_fuzz::{pdu, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(pdu::seeds()), |input: &[u8]| {
    pdu::run(input);
});
