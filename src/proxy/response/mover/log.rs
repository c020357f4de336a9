//! A followed log's cursor, and how it finds the client's place in another backend's response.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use tokio::time::{Instant, timeout, timeout_at};

use super::cursor::{Cursor, Next, Opened, Opening, Place, Reader, Step, Upstream};
use super::source::{ResumeError, Source};
use crate::k8s::log::{Anchor, Block, BlockReader, LogCursor, Misread, Search, Seeker, Window};
use crate::upstream::{BackendId, BackendState, WorkKind};
use crate::work::Mobility;

/// For one window, so that a kubelet that sends without end cannot hold a move.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);
/// For a line that was written before a request was resent to show in the first response.
const LINE_DELAY: Duration = Duration::from_millis(200);
/// A log that grows during each of this many requests is so busy that the client cannot tell where its tail began.
const MAX_RESENDS: usize = 3;

type OpenedLog<S> = Result<Opened<S, BlockReader>, ResumeError>;

impl Cursor for LogCursor {
    type Reader = BlockReader;
    type Place = Anchor;
    const CLIENT_REOPENS: bool = false;
    /// An unready apiserver still reaches its kubelets, so a log that it ends is over.
    const LEAVING: BackendState = BackendState::Draining;

    fn reader(&self) -> BlockReader {
        BlockReader::default()
    }

    fn advance(&mut self, block: Block, _: bool) -> Step {
        match self.follow(block) {
            Ok(bytes) if bytes.is_empty() => Step::Hide,
            Ok(bytes) => Step::Deliver(bytes),
            Err(Misread::NotKubelet) => Step::Resend(None),
            Err(Misread::Ambiguous) => {
                tracing::debug!("the log is cut, since identical lines leave its place in doubt");
                Step::Abort
            }
        }
    }

    fn place(&self) -> Option<Anchor> {
        self.anchor()
    }

    fn resume(&mut self, anchor: Anchor) {
        self.note_move(anchor);
    }

    /// A tail is counted from the log's end, so it must grow by the lines that were written since the first request.
    fn resend<S: Source>(
        &mut self,
        source: Rc<S>,
        mut first: Upstream<S::Body, BlockReader>,
    ) -> Opening<S, BlockReader> {
        let (query, mut resends) = (self.query, 1..MAX_RESENDS);
        let mut lines = self.leave_unread();
        Box::pin(async move {
            loop {
                let opened = open(&*source, source.backend(), |uri| query.resent(uri, lines)).await?;
                let Some(asked) = query.tail.map(|tail| tail.max(lines)) else { return Ok(opened) };
                let due = Instant::now() + LINE_DELAY;
                while Instant::now() < due
                    && let Ok(Next::Item(block)) = timeout_at(due, first.next()).await
                {
                    lines += block.line_starts();
                }
                if lines <= asked || resends.next().is_none() {
                    return Ok(opened);
                }
            }
        })
    }

    fn mobility(&self) -> Mobility {
        Mobility::WhenForced
    }

    /// kubectl takes a clean end for the container's.
    fn can_end(&self) -> bool {
        false
    }
}

impl Place for Anchor {
    type Reader = BlockReader;

    async fn open<S: Source>(&mut self, source: &S, backend: BackendId, patience: Duration, _: bool) -> OpenedLog<S> {
        let too_slow = |_| ResumeError::Unavailable;
        for window in Window::ALL {
            let mut opened =
                timeout(patience, open(source, backend, |uri| window.uri(uri))).await.map_err(too_slow)??;
            let search = seek(&mut opened, Seeker::new(self, window), patience);
            match timeout(SEARCH_TIMEOUT, search).await.map_err(too_slow)? {
                Err(ResumeError::NotInFile) => {}
                result => return result.map(|()| opened),
            }
        }
        Err(ResumeError::NotInFile)
    }
}

async fn open<S: Source>(source: &S, backend: BackendId, rewrite: impl FnOnce(&Uri) -> Option<Uri>) -> OpenedLog<S> {
    let answer = source.open(backend, rewrite, WorkKind::Stream).await?;
    Ok(Opened { upstream: Upstream::new(answer.body, BlockReader::default()), guard: answer.guard })
}

async fn seek<S: Source>(
    log: &mut Opened<S, BlockReader>,
    mut seeker: Seeker<'_>,
    patience: Duration,
) -> Result<(), ResumeError> {
    loop {
        match timeout(patience, log.upstream.next()).await {
            Ok(Next::Item(block)) => match seeker.advance(&block) {
                Search::Unfinished => {}
                Search::Missing => return Err(ResumeError::NotInFile),
                Search::Found(rest) => {
                    log.upstream.unread = rest.map(Box::new);
                    return Ok(());
                }
            },
            // A new file that is still empty looks like a slow backend, so another may do better.
            Err(_) | Ok(Next::Ended(_)) => return Err(ResumeError::Expired),
            Ok(Next::Cut) => return Err(ResumeError::Unavailable),
        }
    }
}

impl Reader for BlockReader {
    type Item = Block;

    fn read(&mut self, chunk: Option<Bytes>) -> Option<Block> {
        self.push(chunk?)
    }

    fn take_rest(&mut self) -> Bytes {
        self.unfinished()
    }
}
