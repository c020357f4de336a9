//! HAProxy's grammar: any text is parsed or refused without a panic, and its variables expand within their limit.
#![no_main]

use apilb::internals::haproxy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = haproxy::duration(text);
    let parsed = haproxy::parse(text, "haproxy.cfg".as_ref(), |name| (name == "PORT").then(|| "6443".into()));
    for directive in parsed.iter().flatten().flat_map(|section| section.tree()) {
        let _ = (directive.quote(), haproxy::duration(directive.arg(1)));
    }
});
