//! What the demo is asked to stage.

use std::time::Duration;

use crate::config::Mode;

pub(crate) struct DemoOptions {
    /// 0 asks for a free port, here and in `admin_port`.
    pub port: u16,
    pub admin_port: u16,
    pub mode: Mode,
    /// For how long one client floods the stand-ins.
    pub flood: Option<Duration>,
    /// Whether the stand-ins restart in turn.
    pub restarts: bool,
}
