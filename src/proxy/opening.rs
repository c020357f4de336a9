//! proxy/opening
