//! No annotation of an untrusted pod loosens a rule, or gets a control character into a message.
#![no_main]

use corepin::internals::{Annotations, Container, Numa, Policy, Rules};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let text = text.replace('@', ".corepin.nri");
    let mut policy = Policy::default();
    policy.placement.numa = Numa::Restricted;
    let annotations = Annotations::parse(text.split(';').filter_map(|pair| pair.split_once('=')), "a");
    let rules = Rules::of(&Container { annotations, ..Container::default() }, &policy);
    assert!(rules.placement.numa >= Numa::Restricted && !rules.placement.distribute);
    assert!(rules.ignored.iter().all(|message| message.len() < 1000 && !message.contains(char::is_control)));
});
