//! A state file that opens is written as one that opens the same.
#![no_main]

use corepin::internals::state_format::{decode, encode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(state) = decode(bytes) {
        assert_eq!(decode(&encode(&state)), Ok(state));
    }
});
