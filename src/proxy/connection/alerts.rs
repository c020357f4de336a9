//! Explains a failed passthrough handshake, from the alerts that are sent in the clear.

use std::net::SocketAddr;

use crate::failure::{Handshake, Side};
use crate::net::Buffer;
use crate::net::relay::Inspector;
use crate::telemetry::handshakes;
use crate::tls::ClientHello;

/// A handshake is over after this many reads from its two ends, at the latest.
const MAX_READS: u8 = 6;

const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const ENCRYPTED: u8 = 23;

pub(crate) struct AlertWatcher {
    hello: ClientHello,
    client: SocketAddr,
    backend: SocketAddr,
    reads: u8,
    backend_has_answered: bool,
}

impl AlertWatcher {
    pub(crate) fn new(hello: ClientHello, client: SocketAddr, backend: SocketAddr) -> Box<Self> {
        Box::new(Self { hello, client, backend, reads: 0, backend_has_answered: false })
    }
}

impl Inspector for Option<Box<AlertWatcher>> {
    fn client_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        inspect(self, Side::Client, &buffer.bytes()[from..]);
        buffer.len()
    }

    fn backend_sent(&mut self, buffer: &mut Buffer, from: usize) -> usize {
        inspect(self, Side::Backend, &buffer.bytes()[from..]);
        buffer.len()
    }
}

fn inspect(state: &mut Option<Box<AlertWatcher>>, from: Side, bytes: &[u8]) {
    let Some(watcher) = state else { return };
    watcher.reads += 1;
    let failure = fatal_alert(from, bytes, watcher.client, watcher.backend, &watcher.hello);
    watcher.backend_has_answered |= from == Side::Backend;
    // Both ends encrypt their alerts from here on. Before the backend's answer, such a record is early data.
    let is_over =
        from == Side::Client && watcher.backend_has_answered && records(bytes).any(|(kind, _)| kind == ENCRYPTED);
    if failure.is_some() || is_over || watcher.reads == MAX_READS {
        *state = None;
    }
    failure.into_iter().for_each(handshakes::report);
}

/// Looks for a fatal alert among the records of one early read from either end of a passthrough connection.
fn fatal_alert(
    from: Side,
    first_bytes: &[u8],
    client: SocketAddr,
    backend: SocketAddr,
    hello: &ClientHello,
) -> Option<Handshake> {
    const FATAL: u8 = 2;
    /// Two bytes of alert, one of type, and the tag. Any handshake message is longer.
    const ENCRYPTED_ALERT_LENGTH: usize = 19;

    let mut previous = None;
    for (kind, body) in records(first_bytes) {
        let alert = match (kind, body) {
            (ALERT, &[FATAL, alert]) => Some(alert.into()),
            // In TLS 1.3 this is the client's first encrypted record, which answers the server's certificate.
            (ENCRYPTED, _)
                if from == Side::Client
                    && previous == Some(CHANGE_CIPHER_SPEC)
                    && body.len() == ENCRYPTED_ALERT_LENGTH =>
            {
                None
            }
            _ => {
                previous = Some(kind);
                continue;
            }
        };
        return Some(Handshake::of_passthrough(from, alert, client, backend, hello));
    }
    None
}

/// The type and the body of each whole TLS record at the start of these bytes.
fn records(mut rest: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let [kind @ CHANGE_CIPHER_SPEC..=ENCRYPTED, 3, 0..=4, high, low, ref after @ ..] = *rest else { return None };
        let (body, next) = after.split_at_checked(usize::from(u16::from_be_bytes([high, low])))?;
        rest = next;
        Some((kind, body))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HANDSHAKE: u8 = 22;

    /// Each read is its sender and the types of its records.
    fn is_watched_after(reads: &[(Side, &[u8])]) -> bool {
        let address = ([127, 0, 0, 1], 6443).into();
        let mut state = Some(AlertWatcher::new(ClientHello::default(), address, address));
        for (from, kinds) in reads {
            let bytes: Vec<_> = kinds.iter().flat_map(|kind| [*kind, 3, 3, 0, 1, 1]).collect();
            inspect(&mut state, *from, &bytes);
        }
        state.is_some()
    }

    #[test]
    fn it_watches_for_as_long_as_an_alert_can_come_in_the_clear() {
        let client = |kinds: &'static [u8]| (Side::Client, kinds);
        let backend = |kinds: &'static [u8]| (Side::Backend, kinds);
        let [plain, finished, data]: [&[u8]; 3] = [&[HANDSHAKE], &[CHANGE_CIPHER_SPEC, ENCRYPTED], &[ENCRYPTED]];
        let tls13 = [client(plain), backend(&[HANDSHAKE, CHANGE_CIPHER_SPEC, ENCRYPTED]), client(finished)];
        assert!(is_watched_after(&tls13[..2]) && !is_watched_after(&tls13));
        let finished: &[u8] = &[CHANGE_CIPHER_SPEC, HANDSHAKE];
        let tls12 = [client(plain), backend(plain), client(finished), backend(finished), client(data)];
        assert!(is_watched_after(&tls12[..4]) && !is_watched_after(&tls12));
        assert!(is_watched_after(&[client(plain), client(data)]), "early data");
    }
}
