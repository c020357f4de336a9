//! Tests of the configuration, in a folder with a cluster's certificates.

mod accepted;
mod documented;
mod refused;

use std::sync::LazyLock;

use super::{Config, Errors};
use crate::tls::tests::forge::{CLIENT_AUTH, Draft, Issued};

/// A terminating listener, with `POOL` and `LISTENER` where more keys go.
const TERMINATING: &str = r#"[pools.api]
backends = ["10.0.0.11:6443"]
ca = "ca.crt"
POOL
[listeners.api]
address = "127.0.0.1:7443"
mode = "terminate"
certificates = [{ cert = "apiserver.crt", key = "apiserver.key" }, MORE]
LISTENER
"#;

static PKI: LazyLock<[(&str, Issued); 6]> = LazyLock::new(|| {
    let (ca, corp) = (Draft::ca("kubernetes").self_signed(), Draft::ca("corp").self_signed());
    let client = Draft::leaf("client").usages(&[CLIENT_AUTH]).by(&ca);
    [
        ("apiserver", Draft::server(&["kubernetes", "api-int.example.com"]).by(&ca)),
        ("public", Draft::server(&["*.example.com"]).by(&corp)),
        ("front-proxy-client", client.clone()),
        ("healthcheck-client", client),
        ("ca", ca),
        ("corp", corp),
    ]
});

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, issued) in &*PKI {
            folder.write(&format!("{name}.crt"), issued.pem());
            folder.write(&format!("{name}.key"), issued.key_pem());
        }
        folder.write("token", "abc.def\r\n");
        folder
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> std::path::PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    fn load(&self, content: impl AsRef<[u8]>) -> Result<Config, Errors> {
        Config::load(&self.write("apilb.toml", content))
    }

    #[track_caller]
    fn valid(&self, content: impl AsRef<[u8]>) -> Config {
        self.load(content).unwrap_or_else(|errors| panic!("{errors}"))
    }
}

fn terminating(pool: &str, more_certificates: &str, listener: &str) -> String {
    TERMINATING.replace("POOL", pool).replace("MORE", more_certificates).replace("LISTENER", listener)
}
