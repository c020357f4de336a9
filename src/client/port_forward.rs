//! A port-forward that fetches a page from the pod, each time on a new forwarded connection.

use bytes::Bytes;

use super::fault::{Fault, FaultCause};
use super::kube_client::KubeClient;
use super::phase::PhaseClock;
use super::spdy::{SessionEvent, SpdySession};
use super::upgraded::{DuplexConn, StreamProtocol};

/// Each stream keeps one page to compare the next with.
const MAX_PAGE_BYTES: usize = 1 << 20;

pub(crate) struct PortForward {
    session: SpdySession,
    requests: u64,
}

impl PortForward {
    pub(crate) async fn open(
        client: &KubeClient,
        pod: &str,
        protocol: StreamProtocol,
        clock: &mut PhaseClock,
    ) -> Result<Self, Fault> {
        let path = client.pod_path(pod) + "/portforward";
        let conn = match protocol {
            StreamProtocol::Spdy => DuplexConn::spdy(client, &path, "portforward.k8s.io", clock).await?,
            // SPDY inside a WebSocket, as kubectl does it from 1.31.
            StreamProtocol::Websocket => {
                DuplexConn::websocket(client, &path, &["SPDY/3.1+portforward.k8s.io"], clock).await?.0
            }
        };
        Ok(Self { session: SpdySession::new(conn), requests: 0 })
    }

    pub(crate) async fn fetch(&mut self, port: u16, path: &str) -> Result<FetchedPage, Fault> {
        let (number, request) = (port.to_string(), self.requests.to_string());
        self.requests += 1;
        let [errors, data] = ["error", "data"]
            .map(|kind| self.session.open(&[("streamtype", kind), ("port", &number), ("requestid", &request)]));
        let mut page = FetchedPage(Vec::new());
        // An error may come after the data stream has ended.
        let (mut data_ended, mut errors_ended) = (false, false);
        while !(page.is_complete() || data_ended && errors_ended) {
            match self.session.next().await? {
                SessionEvent::Accepted(stream) if stream == errors => self.session.finish(errors),
                SessionEvent::Accepted(stream) if stream == data => {
                    self.session.send(data, Bytes::from(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n")));
                }
                SessionEvent::Data { stream, payload, last } if stream == data => {
                    page.0.extend_from_slice(&payload);
                    data_ended |= last;
                }
                SessionEvent::Data { stream, payload, last } if stream == errors => match &*payload {
                    [] => errors_ended |= last,
                    text => return Err(self.port_fault(port, &String::from_utf8_lossy(text))),
                },
                SessionEvent::Closed => return Err(self.closed()),
                _ => {}
            }
            if page.0.len() > MAX_PAGE_BYTES {
                return Err(self.port_fault(port, "the page is larger than 1 MiB"));
            }
        }
        self.session.finish(data);
        if page.0.is_empty() { Err(self.port_fault(port, "it closed without an answer")) } else { Ok(page) }
    }

    /// Reads the connection between fetches, to answer pings. Returns only when it breaks. Safe to cancel.
    pub(crate) async fn broken(&mut self) -> Fault {
        loop {
            match self.session.next().await {
                Ok(SessionEvent::Closed) => return self.closed(),
                Err(fault) => return fault,
                Ok(_) => {}
            }
        }
    }

    fn closed(&self) -> Fault {
        self.session.conn.fault(FaultCause::Closed, "the port-forward's connection ended")
    }

    fn port_fault(&self, port: u16, problem: &str) -> Fault {
        self.session.conn.fault(FaultCause::PortClosed, format!("port {port} of the pod: {problem}"))
    }
}

/// An HTTP/1.0 response.
pub(crate) struct FetchedPage(Vec<u8>);

impl FetchedPage {
    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }

    /// How many bytes of the status line and the body differ. Headers hold dates and request IDs, so they may.
    pub(crate) fn difference(&self, other: &Self) -> usize {
        let differing =
            |a: &[u8], b: &[u8]| a.iter().zip(b).filter(|(a, b)| a != b).count() + a.len().abs_diff(b.len());
        differing(self.status_line(), other.status_line()) + differing(self.split().1, other.split().1)
    }

    fn status_line(&self) -> &[u8] {
        self.0.split(|byte| *byte == b'\n').next().unwrap_or_default()
    }

    /// The head, which is empty until it is whole, and the body.
    fn split(&self) -> (&[u8], &[u8]) {
        self.0.split_at(memchr::memmem::find(&self.0, b"\r\n\r\n").map_or(0, |end| end + 4))
    }

    /// containerd passes on the pod's close a second late, so we go by `Content-Length`.
    fn is_complete(&self) -> bool {
        let (head, body) = self.split();
        let head = String::from_utf8_lossy(head).to_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse::<usize>().ok());
        length.is_some_and(|length| body.len() >= length)
    }
}
