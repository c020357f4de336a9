//! Parsers and hot functions, opened to the benchmarks and fuzz targets. Not an API.

pub use crate::k8s::spdy;
pub use crate::import::{haproxy::syntax as haproxy, nginx::syntax as nginx};
