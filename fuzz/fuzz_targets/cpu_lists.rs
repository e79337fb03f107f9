//! Whatever is read as a list or a mask is printed as a list that reads the same.
#![no_main]

use corepin::internals::CpuSet;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for set in [text.parse(), CpuSet::from_mask(text)].into_iter().flatten() {
        assert_eq!(set.to_string().parse(), Ok(set));
    }
});
