//! proxy/handshake
