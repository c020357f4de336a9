//! telemetry/handshakes
