//! The real proxy in front of three stand-in apiservers, all on loopback and in one process.
//!
//! The stand-ins share one store in memory, as apiservers share etcd. They know enough of Kubernetes for real kubectl
//! to work with the pod `box` and with ConfigMaps. They run no programs and open no connections.

mod api;
mod auth;
mod cpu;
mod discovery;
mod exec;
mod files;
mod flood;
mod options;
mod pki;
mod pod;
mod port_forward;
mod protobuf;
mod read;
mod reply;
mod request;
mod resource;
mod selector;
mod stand_in;
mod store;
mod upgrade;
mod watch;
mod write;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::runtime::Runtime;

use self::auth::Authenticator;
use self::cpu::Cpu;
use self::files::DemoFiles;
pub(crate) use self::options::DemoOptions;
use self::pki::Pki;
use self::stand_in::StandIn;
use self::store::Store;
use crate::config::{self, Config};
use crate::server::{Server, StartError};
use crate::tls::{self, KeyPair, LoadError, MinVersion};

const STAND_INS: u16 = 3;

pub(crate) struct Demo {
    pub address: SocketAddr,
    pub admin: SocketAddr,
    pub stand_ins: Vec<SocketAddr>,
    pub token: String,
    pub files: DemoFiles,
    server: Server,
    runtime: Runtime,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DemoError {
    #[error("cannot write the demo's files: {0}\nfix: set TMPDIR to a folder that you can write to")]
    Files(io::Error),
    #[error("cannot make the demo's certificates: {0}")]
    Pki(#[from] rcgen::Error),
    #[error("cannot use the demo's certificates: {0}")]
    Load(#[from] LoadError),
    #[error("cannot start the stand-in apiservers on 127.0.0.1: {0}")]
    StandIns(io::Error),
    #[error(transparent)]
    Config(#[from] config::Errors),
    #[error(transparent)]
    Proxy(#[from] StartError),
}

impl Demo {
    pub(crate) fn start(options: DemoOptions) -> Result<Self, DemoError> {
        let pki = Pki::generate()?;
        let runtime = Runtime::new().map_err(DemoError::StandIns)?;
        let stand_ins = start_stand_ins(&pki, &runtime, &options)?;

        let files = DemoFiles::create(&pki, &options, &stand_ins).map_err(DemoError::Files)?;
        let server = Server::start(Config::load(&files.config())?)?;
        let (address, admin) = (server.listeners()[0].1, server.admin()[0]);
        files.write_kubeconfig(address, &pki.token).map_err(DemoError::Files)?;
        if let Some(duration) = options.flood {
            runtime.spawn(flood::run(&pki, address, duration)?);
        }
        Ok(Self { address, admin, stand_ins, token: pki.token, files, server, runtime })
    }

    /// Serves until a signal stops the proxy, then removes the files.
    pub(crate) fn wait(self) {
        self.server.wait();
        self.runtime.shutdown_background();
    }
}

fn start_stand_ins(pki: &Pki, runtime: &Runtime, options: &DemoOptions) -> Result<Vec<SocketAddr>, DemoError> {
    let for_flood = options.flood.is_some();
    let _inside = runtime.enter();
    let serving = KeyPair::parse(pki.serving.cert.as_bytes(), pki.serving.key.as_bytes())?;
    let tls = tls::server_config(&serving, None, MinVersion::default());
    let authenticator = Arc::new(Authenticator::new(pki)?);
    let mut objects = resource::initial_objects(pki);
    if for_flood {
        objects.extend(flood::objects());
    }
    let store = Arc::new(Store::with(objects));
    (1..=STAND_INS)
        .map(|number| StandIn {
            number,
            tls: tls.clone(),
            authenticator: authenticator.clone(),
            store: store.clone(),
            cpu: for_flood.then(Cpu::default),
        })
        .map(|stand_in| stand_in.spawn(options.restarts.then_some(STAND_INS)).map_err(DemoError::StandIns))
        .collect()
}
