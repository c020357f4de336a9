//! A small Kubernetes client for `doctor`, `loadtest` and `init`: kubeconfig, requests, exec and port-forward.
//!
//! It neither pools connections nor retries, since either would hide faults of the path.

mod control_plane;
mod credentials;
mod dial;
mod exec;
mod fault;
mod kube_client;
mod kubeconfig;
mod kuberc;
mod phase;
mod pods;
mod port_forward;
mod proxy;
mod request;
mod response;
mod server_url;
mod spdy;
mod upgraded;

pub(crate) use control_plane::ServiceEndpoint;
pub(crate) use exec::CatExec;
pub(crate) use fault::{Fault, FaultCause, printable};
pub(crate) use kube_client::KubeClient;
pub(crate) use kubeconfig::{ClusterFlags, ResolvedContext};
pub(crate) use phase::{Phase, PhaseClock};
pub(crate) use pods::{PodContainer, escape};
pub(crate) use port_forward::{FetchedPage, PortForward};
pub(crate) use request::HttpConnection;
pub(crate) use upgraded::StreamProtocol;
