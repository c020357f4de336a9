//! The demo's folder: certificates, the proxy's configuration, and a kubeconfig.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::options::DemoOptions;
use super::pki::Pki;
use crate::config::Mode;

/// Only its owner can enter the folder. Dropping this removes it.
pub(crate) struct DemoFiles(TempDir);

impl DemoFiles {
    pub(crate) fn create(pki: &Pki, options: &DemoOptions, stand_ins: &[SocketAddr]) -> io::Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("apilb-demo-").permissions(Permissions::from_mode(0o700)).tempdir()?;
        if folder.path().to_str().is_none() {
            return Err(io::Error::other("the temporary folder's path is not UTF-8"));
        }
        let files = Self(folder);
        fs::write(files.ca(), &pki.ca)?;
        for (name, pair) in
            [("apiserver", &pki.serving), ("admin", &pki.admin), ("front-proxy-client", &pki.front_proxy)]
        {
            fs::write(files.directory().join(format!("{name}.crt")), &pair.cert)?;
            fs::write(files.directory().join(format!("{name}.key")), &pair.key)?;
        }
        fs::write(files.config(), proxy_config(options, stand_ins))?;
        Ok(files)
    }

    pub(crate) fn write_kubeconfig(&self, server: SocketAddr, token: &str) -> io::Result<()> {
        let text = format!(
            "apiVersion: v1
kind: Config
current-context: certificate
clusters:
- {{name: demo, cluster: {{server: \"https://{server}\", certificate-authority: ca.crt}}}}
users:
- {{name: certificate, user: {{client-certificate: admin.crt, client-key: admin.key}}}}
- {{name: token, user: {{token: {token}}}}}
contexts:
- {{name: certificate, context: {{cluster: demo, user: certificate}}}}
- {{name: token, context: {{cluster: demo, user: token}}}}
"
        );
        fs::write(self.kubeconfig(), text)
    }

    pub(crate) fn directory(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn kubeconfig(&self) -> PathBuf {
        self.directory().join("kubeconfig")
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.directory().join("apilb.toml")
    }

    pub(crate) fn ca(&self) -> PathBuf {
        self.directory().join("ca.crt")
    }
}

fn proxy_config(&DemoOptions { port, admin_port, mode, .. }: &DemoOptions, stand_ins: &[SocketAddr]) -> String {
    let backends: Vec<_> = stand_ins.iter().map(SocketAddr::to_string).collect();
    let (identity, mode) = match mode {
        Mode::Terminate => (
            "client_ca = \"ca.crt\"\nfront_proxy = { cert = \"front-proxy-client.crt\", key = \"front-proxy-client.key\" }\n",
            "mode = \"terminate\"\ncertificates = [{ cert = \"apiserver.crt\", key = \"apiserver.key\" }]",
        ),
        Mode::Passthrough => ("", "mode = \"passthrough\""),
    };
    format!(
        r#"control_socket = "apilb.sock"

[admin]
address = "127.0.0.1:{admin_port}"

[log]
level = "warn"

# Ctrl-C need not wait for an outer load balancer, nor for long streams.
[timeouts]
shutdown_delay = "0s"
shutdown = "1s"

[pools.api]
backends = {backends:?}
ca = "ca.crt"
{identity}
[listeners.api]
address = "127.0.0.1:{port}"
pool = "api"
{mode}
"#
    )
}
