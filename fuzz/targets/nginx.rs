//! nginx's grammar: any text is parsed or refused without a panic.
#![no_main]

use apilb::internals::nginx;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = nginx::duration(text);
    for directive in nginx::parse(text, "nginx.conf".as_ref()).iter().flatten().flat_map(|top| top.tree()) {
        let _ = (directive.quote(), nginx::duration(directive.arg(0)));
    }
});
