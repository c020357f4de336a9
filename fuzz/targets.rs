//! The fuzz targets. Each takes any bytes, and panics on a finding.

mod certificate;
mod client_hello;
mod exec;
mod haproxy;
mod nginx;
mod port_forward;
mod request;
mod spdy;
mod watch;

type Target = fn(&[u8]);

/// Each has a folder of the same name in seeds/.
pub(crate) const TARGETS: &[(&str, Target)] = &[
    ("certificate", certificate::run),
    ("client_hello", client_hello::run),
    ("exec", exec::run),
    ("haproxy", haproxy::run),
    ("nginx", nginx::run),
    ("port_forward", port_forward::run),
    ("request", request::run),
    ("spdy", spdy::run),
    ("watch", watch::run),
];

/// An input's first byte picks a variant, its second how the rest is cut into reads.
struct Input<'a> {
    variant: u8,
    piece: usize,
    bytes: &'a [u8],
}

impl<'a> Input<'a> {
    fn of(data: &'a [u8]) -> Option<Self> {
        let ([variant, piece], bytes) = data.split_first_chunk()?;
        (!bytes.is_empty()).then_some(Self { variant: *variant, piece: usize::from(*piece) + 1, bytes })
    }
}
