//! A worker's accounts: what each client has used on this thread since the last `publish`, and what it has open.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use super::report::TopReport;
use super::table::{Activity, ClientTable, WorkerId};
use super::usage::{OpenCounts, OpenKind, RequestKind, Traffic};
use crate::k8s::request::RequestInfo;
use crate::net::Guarded;
use crate::who::Who;

/// After this many new accounts a worker publishes early, which closes all that have nothing open.
const MAX_NEW_ACCOUNTS: usize = 1024;

static TABLE: LazyLock<Guarded<ClientTable>> = LazyLock::new(|| Guarded::new(ClientTable::default()));

thread_local! {
    static ACCOUNTS: RefCell<Accounts> = RefCell::new(Accounts::new());
}

/// What a request has used since it was last charged.
pub(crate) struct Charge<'a> {
    pub usage: Traffic,
    pub request: &'a RequestInfo,
    pub user_agent: Option<&'a str>,
    pub address: IpAddr,
}

/// Counts as open for its client until it is dropped.
pub(crate) struct OpenStream {
    account: Rc<Account>,
    kind: OpenKind,
}

struct Accounts {
    worker: WorkerId,
    by_client: HashMap<Who, Rc<Account>>,
    new_accounts: usize,
    published: Instant,
}

#[derive(Default)]
struct Account {
    /// Absent while the client is idle, as most are.
    activity: RefCell<Option<Box<Activity>>>,
    open: Cell<OpenCounts>,
}

pub(crate) fn charge(who: Who, Charge { usage, request, user_agent, address }: Charge<'_>) {
    account(who).record(|activity| {
        let weight = usage.weight();
        activity.usage.add(&usage, 1.0);
        activity.kinds.add(weight, |kind| kind.matches(request), || RequestKind::of(request));
        if let Some(agent) = user_agent {
            activity.agents.add(weight, |known| **known == *agent, || agent.into());
        }
        note_address(activity, address);
    });
}

/// Adds this thread's accounts to the table. Each worker calls it once a second.
pub(crate) fn publish() {
    ACCOUNTS.with_borrow_mut(Accounts::publish);
}

/// The `limit` heaviest clients, as of a second ago at most.
pub(crate) fn report(limit: usize) -> TopReport {
    TABLE.lock().report(limit)
}

fn account(who: Who) -> Rc<Account> {
    ACCOUNTS.with_borrow_mut(|accounts| {
        if accounts.new_accounts >= MAX_NEW_ACCOUNTS {
            accounts.publish();
        }
        let account = accounts.by_client.entry(who).or_insert_with(|| {
            accounts.new_accounts += 1;
            Rc::default()
        });
        account.clone()
    })
}

fn note_address(activity: &mut Activity, address: IpAddr) {
    if activity.last_address.replace(address) != Some(address) {
        activity.addresses.add(address);
    }
}

impl Accounts {
    fn new() -> Self {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let worker = WorkerId(NEXT_ID.fetch_add(1, Relaxed));
        Self { worker, by_client: HashMap::new(), new_accounts: 0, published: Instant::now() }
    }

    fn publish(&mut self) {
        let accounts =
            self.by_client.iter().map(|(who, account)| (who.clone(), account.activity.take(), account.open.get()));
        let mut table = TABLE.lock();
        // Read under the lock, so that the table's time never runs backwards.
        let now = Instant::now();
        table.update(self.worker, now, now - self.published, accounts);
        drop(table);
        self.by_client.retain(|_, account| Rc::strong_count(account) > 1);
        self.by_client.shrink_to(2 * self.by_client.len());
        (self.new_accounts, self.published) = (0, now);
    }
}

impl Account {
    fn record(&self, change: impl FnOnce(&mut Activity)) {
        change(self.activity.borrow_mut().get_or_insert_default());
    }

    fn count(&self, kind: OpenKind, change: i32) {
        let mut open = self.open.get();
        open[kind as usize] = open[kind as usize].saturating_add_signed(change);
        self.open.set(open);
    }
}

impl OpenStream {
    pub(crate) fn new(who: Who, kind: OpenKind) -> Self {
        let account = account(who);
        account.count(kind, 1);
        Self { account, kind }
    }

    pub(crate) fn passthrough(address: IpAddr) -> Self {
        let stream = Self::new(Who::at(address), OpenKind::Connection);
        stream.account.record(|activity| {
            activity.usage.connections += 1.0;
            note_address(activity, address);
        });
        stream
    }

    pub(crate) fn kind(&self) -> OpenKind {
        self.kind
    }

    pub(crate) fn add_bytes(&self, bytes: u64) {
        if bytes > 0 {
            self.account.record(|activity| activity.usage.bytes += bytes as f64);
        }
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.account.count(self.kind, -1);
    }
}
