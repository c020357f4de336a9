//! What the apiservers say of their own authentication, in the ConfigMap `extension-apiserver-authentication`.

use std::sync::Arc;

use serde_json::Value;

use crate::tls::Roots;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Trust {
    /// The headers that name a user; a trailing `*` makes a prefix. `BackendStatus::knows_identity_headers` says whether
    /// a backend can have others.
    pub identity_headers: Vec<String>,
    pub client_cas: ClientCas,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) enum ClientCas {
    /// The pool's `client_ca` is then trusted as it is.
    #[default]
    Unread,
    /// The apiserver takes no client certificates.
    None,
    Some(Arc<Roots>),
}

impl Trust {
    pub(super) fn parse(config_map: &[u8]) -> Option<Self> {
        let json: Value = serde_json::from_slice(config_map).ok()?;
        let data = json["data"].as_object()?;
        let mut headers = Vec::new();
        for (key, suffix) in
            [("username-headers", ""), ("uid-headers", ""), ("group-headers", ""), ("extra-headers-prefix", "*")]
        {
            if let Some(list) = data.get(&format!("requestheader-{key}")) {
                let names: Option<Vec<String>> = serde_json::from_str(list.as_str()?).ok()?;
                headers.extend(names.into_iter().flatten().map(|name| name + suffix));
            }
        }
        // The list can hold certificates that only Go reads. No chain of ours ends in one, so they are left out.
        let bundle = data.get("client-ca-file").and_then(Value::as_str);
        let roots = bundle.map(|pem| Arc::new(Roots::parse_usable(pem).0));
        Some(Self { identity_headers: headers, client_cas: roots.map_or(ClientCas::None, ClientCas::Some) })
    }

    /// What is left when RBAC forbids the read. Headers that were listed stay stripped, but an old list of CAs would
    /// refuse each new one for ever.
    pub(super) fn forbidden(&self) -> Self {
        Self { client_cas: ClientCas::Unread, ..self.clone() }
    }

    pub(super) fn lists_header(&self, name: &str) -> bool {
        self.identity_headers.iter().any(|listed| listed.trim().eq_ignore_ascii_case(name))
    }
}
