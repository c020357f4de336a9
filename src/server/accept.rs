//! The tasks that accept connections, one for each port.

use std::rc::Rc;

use super::admin;
use super::process::Process;
use crate::net::spawn_task;
use crate::telemetry::panics::critical;

/// Starts to accept on the ports that do not yet.
pub(super) fn start(process: &Rc<Process>) {
    for port in process.ports.borrow_mut().iter_mut().filter(|port| port.accepting.is_none()) {
        let (process, socket) = (process.clone(), port.socket.clone());
        let is_bound = socket.descriptor().is_some();
        if !is_bound {
            tracing::warn!(address = %socket.address, "waiting for the port, which another program holds");
        }
        port.accepting = Some(match port.listener.clone() {
            Some((name, state)) => {
                if is_bound {
                    tracing::info!(listener = &*name, address = %socket.address, "listening");
                }
                spawn_task(critical("accept loop", async move {
                    loop {
                        let (stream, peer) = socket.accept().await;
                        process.workers.assign(stream, peer, &state);
                    }
                }))
            }
            None => {
                if is_bound {
                    tracing::info!(address = %socket.address, "admin listening");
                }
                spawn_task(critical("admin port", admin::serve(process, socket)))
            }
        });
    }
}
