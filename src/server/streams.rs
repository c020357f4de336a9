//! Lists and closes execs, attaches and port-forwards, in this process and in those that it took over from.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::control::{ControlRequest, LINE_TIMEOUT};
use super::process::Process;
use crate::config::HostPort;
use crate::telemetry::pod_streams::{PodStreamId, PodStreamReport};
use crate::upstream::Pool;
use crate::work::{self, Command, CutReason, Placement};

/// How often `close` looks whether its stream has ended.
const REPEAT_INTERVAL: Duration = Duration::from_millis(20);
/// Longer than a closed stream's client has to read why, and shorter than a successor waits for our answer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often an earlier process is asked what it still carries, and how long it has to answer.
const COUNT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StreamList {
    /// The oldest first.
    pub streams: Vec<PodStreamReport>,
    /// Why the list may lack some.
    pub warnings: Vec<String>,
    /// Whether any backend was looked at. If none was, the name that was asked for is wrong.
    pub has_backend: bool,
}

/// All of them, or those on one backend, given as `[POOL/]ADDRESS`.
pub(super) async fn list(process: &Process, backend: Option<String>) -> Result<StreamList, String> {
    let target = backend.as_deref().map(parse_backend).transpose()?;
    let backends_of = |pool: &Arc<Pool>| match &target {
        Some((Some(name), _)) if **name != *pool.name => Vec::new(),
        Some((_, address)) => pool.named(address),
        None => pool.backends(),
    };
    let backends: Vec<_> = process.pools().iter().flat_map(backends_of).map(|backend| backend.id).collect();
    let has_backend = !backends.is_empty();
    let entries = work::list(move |work| work.pod_stream.is_some() && backends.contains(&work.backend)).await;
    let mut list: StreamList = match ask_predecessor(process, &ControlRequest::Streams { backend }).await {
        Ok(theirs) => theirs.unwrap_or_default(),
        Err(error) => {
            StreamList { warnings: vec![format!("{error}, so its streams are missing")], ..StreamList::default() }
        }
    };
    list.has_backend |= has_backend;
    list.streams.extend(entries.iter().filter_map(|entry| Some(entry.pod_stream.as_ref()?.report())));
    // A port-forward that is moving is on two backends.
    list.streams.sort_by_key(|stream| stream.id);
    list.streams.dedup_by_key(|stream| stream.id);
    list.streams.sort_by_key(|stream| std::cmp::Reverse(stream.age_seconds));
    Ok(list)
}

fn parse_backend(text: &str) -> Result<(Option<&str>, HostPort), String> {
    // The slashes of `https://` name no pool.
    let named = text.split_once('/').filter(|(_, address)| !address.starts_with('/'));
    let (pool, address) = named.map_or((None, text), |(pool, address)| (Some(pool), address));
    Ok((pool, address.parse().map_err(|error| format!("{address:?} is no address: {error}"))?))
}

/// Returns the stream once it has ended, or `None` if there is no such stream.
pub(super) async fn close(process: &Process, id: PodStreamId) -> Result<Option<PodStreamReport>, String> {
    let is_meant = move |work: &Placement| work.pod_stream.as_ref().is_some_and(|stream| stream.id == id);
    let Some(report) = work::list(is_meant).await.first().and_then(|entry| Some(entry.pod_stream.as_ref()?.report()))
    else {
        // An earlier process exits with its last stream, perhaps before it has answered. So that is looked up first.
        let theirs = ask_predecessor::<StreamList>(process, &ControlRequest::Streams { backend: None }).await?;
        let report = theirs.unwrap_or_default().streams.into_iter().find(|stream| stream.id == id);
        ask_predecessor::<IgnoredAny>(process, &ControlRequest::Close { id }).await?;
        return Ok(report);
    };
    let until_gone = async {
        while work::send_to(is_meant, Command::Cut(CutReason::Closed)).await > 0 {
            sleep(REPEAT_INTERVAL).await;
        }
    };
    timeout(CLOSE_TIMEOUT, until_gone).await.map_err(|_| format!("stream {id} has not ended yet\nfix: try again"))?;
    Ok(Some(report))
}

/// Keeps the predecessor's latest status, whose streams count in our own status and metrics.
pub(super) async fn follow_predecessor(process: Rc<Process>) {
    while process.has_predecessor() {
        if let Ok(status) = timeout(COUNT_INTERVAL, ask_predecessor(&process, &ControlRequest::Status)).await {
            process.predecessor_load.replace(status.ok().flatten());
        }
        sleep(COUNT_INTERVAL).await;
    }
    process.predecessor_load.take();
}

/// `None` where there is no earlier process.
async fn ask_predecessor<T: DeserializeOwned>(
    process: &Process,
    request: &ControlRequest,
) -> Result<Option<T>, String> {
    let Some(conn) = &mut *process.predecessor.lock().await else { return Ok(None) };
    timeout(LINE_TIMEOUT, conn.ask(request)).await.map_err(|_| "an earlier apilb process does not answer")?
}
