//! Parsers and hot functions, opened to the benchmarks and fuzz targets. Not an API.

pub use crate::acl::{BlockList, BlockRule, Claimant};
pub use crate::config::Config;
pub use crate::import::{haproxy::syntax as haproxy, nginx::syntax as nginx};
pub use crate::k8s::spdy;
pub use crate::k8s::{exec, identity, port_forward, request, watch};
pub use crate::tls::{CertificateInfo, ClientHello, HelloOutcome, HelloParser, KeyPair, Roots, Subject, client_config};
pub use crate::who::Who;
