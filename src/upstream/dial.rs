//! upstream/dial
