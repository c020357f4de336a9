//! Gives memory back to the system after a burst.

use std::rc::Rc;
use std::time::Duration;

use super::process::Process;

/// For bursts that came and went between two looks.
const SECONDS_AT_MOST: u32 = 60;

/// Trimming holds the allocator's locks for a moment, so it waits until a quarter of the load has gone.
pub async fn give_back(process: Rc<Process>) {
    let (mut peak, mut seconds) = (0, 0);
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let tasks = process.workers.tasks();
        (peak, seconds) = (peak.max(tasks), seconds + 1);
        if peak - tasks > (peak / 4).max(16) || seconds == SECONDS_AT_MOST {
            trim();
            (peak, seconds) = (tasks, 0);
        }
    }
}

/// By itself, glibc returns only the top of each heap, and one live object there keeps all below it.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "the only way to have glibc make the madvise calls for its free pages")]
fn trim() {
    // SAFETY: it takes no pointer, touches only free chunks, and locks each arena itself.
    unsafe { libc::malloc_trim(0) };
}

#[cfg(not(target_env = "gnu"))]
fn trim() {}
