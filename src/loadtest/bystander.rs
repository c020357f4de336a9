//! A small read beside the load, on a connection that stays open as a controller's or a kubelet's does.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::load_run::LoadRun;
use crate::client::{Fault, HttpConnection, KubeClient, Phase, PhaseClock};

/// Every user may read it, and unlike `/readyz` it is not exempt from Priority and Fairness.
const PATH: &str = "/version";
pub(crate) const READ_INTERVAL: Duration = Duration::from_millis(200);
/// The quickest of these is the time with no load. The first also opens the connection.
const READS_BEFORE_LOAD: usize = 3;

#[derive(Default)]
pub(crate) struct Bystander {
    connection: Option<HttpConnection>,
}

impl Bystander {
    pub(crate) async fn read_before_load(&mut self, run: &LoadRun) {
        for _ in 0..READS_BEFORE_LOAD {
            let Ok(time) = self.read(&run.client).await else { return };
            run.recorder.bystander_before_load(time);
        }
    }

    pub(crate) async fn read_until_end(mut self, run: &LoadRun) {
        let record =
            |time: Duration| run.recorder.bystander_read(time, (time.div_duration_f64(READ_INTERVAL) as u64).max(1));
        while !run.ending.is_cancelled() {
            let start = Instant::now();
            match run.ending.run_until_cancelled(self.read(&run.client)).await {
                Some(Ok(time)) => record(time),
                Some(Err((phase, fault))) => run.recorder.bystander_failed(phase, fault),
                // A read that hangs until the end counts with the time that it has waited.
                None if start.elapsed() > READ_INTERVAL => record(start.elapsed()),
                None => {}
            }
            run.ending.run_until_cancelled(sleep_until(start + READ_INTERVAL)).await;
        }
    }

    /// The time includes a new connection, if the read needed one.
    async fn read(&mut self, client: &KubeClient) -> Result<Duration, (Phase, Fault)> {
        let (start, mut clock) = (Instant::now(), PhaseClock::start());
        let attempt = async {
            // A server may close a kept connection at any time. Go's `http.Transport` then sends a GET again.
            if let Some(mut connection) = self.connection.take() {
                clock.enter(Phase::Upgrade);
                if let Ok(answer) = ask(client, &mut connection).await {
                    self.connection = Some(connection);
                    return answer;
                }
                clock.enter(Phase::Connect);
            }
            let mut connection = client.connection(&mut clock).await?;
            clock.enter(Phase::Upgrade);
            let answer = ask(client, &mut connection).await?;
            self.connection = Some(connection);
            answer
        };
        client.with_timeout("the bystander's read", attempt).await.map_err(|fault| (clock.current, fault))?;
        Ok(start.elapsed())
    }
}

/// The outer fault is the connection's, and the inner one a refusal for overload.
async fn ask(client: &KubeClient, connection: &mut HttpConnection) -> Result<Result<(), Fault>, Fault> {
    let response = client.read(client.send_on(connection, Method::GET, PATH, &[], Bytes::new()).await?).await?;
    let overloaded = response.status.is_server_error() || response.status == StatusCode::TOO_MANY_REQUESTS;
    Ok(if overloaded { Err(client.refusal_fault(&response).await) } else { Ok(()) })
}
