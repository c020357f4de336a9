//! What a mock apiserver answers.
//!
//! It authenticates as the real one does, and serves `/readyz`, SelfSubjectReview, the ConfigMap of header names and
//! watches. An upgrade gets a tunnel that echoes. Any other request gets 200 with its own body and trailers, and the
//! mock's number in `x-backend`. A test can answer instead: by a [`Behaviour::script`], or by sending `x-hold` or `x-raw`.

use super::{Body, Cert, Feed, Http, Mock, Reader, UID, Wire, credential_id, full, pipe, pki, store, values};
use http::{HeaderMap, Method, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rustls::SupportedProtocolVersion;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, mpsc, oneshot};
use x509_parser::prelude::{FromDer, X509Certificate};

pub const REVIEW: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
pub const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

type Script = Arc<dyn Fn(&Seen) -> Option<Reply> + Send + Sync>;

#[derive(Clone)]
pub struct Behaviour {
    pub cert: Cert,
    pub tls_versions: &'static [&'static SupportedProtocolVersion],
    /// The highest version offered.
    pub http: Http,
    pub stream_limit: u32,
    pub handshake_delay: std::time::Duration,
    /// The next HTTP/2 connection gets a GOAWAY that leaves out its first stream. Turns itself off.
    pub goaway_before_first_stream: bool,
    pub readyz: Readyz,
    pub front_proxy: FrontProxy,
    /// The `data` of [`CONFIG_MAP`]; with `None`, reading it is forbidden.
    pub config_map: Option<Value>,
    /// The `userInfo` of tokens. Besides these, `token-NAME` and `token-NAME.ANYTHING` are the user NAME.
    pub users: BTreeMap<String, Value>,
    pub revoked_tokens: Vec<String>,
    /// Whether requests are kept for `seen`.
    pub records: bool,
    script: Option<Script>,
}

impl Behaviour {
    /// Sees each request first, probes too. With `None`, the mock answers as usual.
    pub fn script(&mut self, script: impl Fn(&Seen) -> Option<Reply> + Send + Sync + 'static) {
        self.script = Some(Arc::new(script));
    }
}

impl Default for Behaviour {
    fn default() -> Behaviour {
        Behaviour {
            cert: pki().server.clone(),
            tls_versions: rustls::ALL_VERSIONS,
            http: Http::H2,
            stream_limit: 100,
            handshake_delay: std::time::Duration::ZERO,
            goaway_before_first_stream: false,
            readyz: Readyz::Ok,
            front_proxy: FrontProxy::Trusted,
            config_map: Some(json!({
                "client-ca-file": pki().ca.pem(),
                "requestheader-client-ca-file": pki().front_ca.pem(),
                "requestheader-allowed-names": r#"["front-proxy-client"]"#,
                "requestheader-username-headers": r#"["X-Remote-User"]"#,
                "requestheader-uid-headers": r#"["X-Remote-Uid"]"#,
                "requestheader-group-headers": r#"["X-Remote-Group"]"#,
                "requestheader-extra-headers-prefix": r#"["X-Remote-Extra-"]"#,
            })),
            users: BTreeMap::new(),
            revoked_tokens: Vec::new(),
            records: true,
            script: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Readyz {
    Ok,
    /// 500, as when etcd is away.
    Failing,
    ShuttingDown,
    /// 401 unless the probe has a credential, as with `--anonymous-auth=false`.
    NeedsCredential,
}

/// What the apiserver makes of the front-proxy certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrontProxy {
    Trusted,
    /// No `--requestheader-uid-headers`, as under kubeadm.
    TrustedWithoutUid,
    /// No `--requestheader-group-headers`.
    TrustedWithoutGroups,
    /// No `--requestheader-client-ca-file`.
    Unknown,
    /// Its CA is in `--client-ca-file` alone, so each request is from the user `front-proxy-client`.
    TakenForUser,
}

pub enum Reply {
    Answer(Response<Body>),
    /// RST_STREAM, or a closed connection over HTTP/1.1.
    Reset(h2::Reason),
    /// As if the request had come with `x-hold`.
    Hold,
}

impl Reply {
    pub fn with(status: u16, headers: &[(&str, &str)], body: impl Into<bytes::Bytes>) -> Reply {
        Reply::Answer(response(status, headers, full(body)))
    }

    /// A Kubernetes Status.
    pub fn status(code: u16, reason: &str, message: &str) -> Reply {
        let status = json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": message, "reason": reason, "code": code});
        Reply::json(code, &status)
    }

    pub fn json(code: u16, value: &Value) -> Reply {
        Reply::with(code, &[("content-type", "application/json")], format!("{value}\n"))
    }

    /// What `--shutdown-send-retry-after` sends.
    pub fn shutting_down() -> Reply {
        let headers = [
            ("retry-after", "5"),
            ("content-type", "text/plain; charset=utf-8"),
            ("x-content-type-options", "nosniff"),
        ];
        Reply::with(429, &headers, "The apiserver is shutting down, please try again later.\n")
    }

    /// What a stopping apiserver sends without that flag.
    pub fn shutting_down_503() -> Reply {
        let status = r#"{"kind":"Status","status":"Failure","message":"apiserver is shutting down","code":503}"#;
        Reply::with(503, &[("retry-after", "1"), ("content-type", "application/json")], status)
    }
}

pub fn response(status: u16, headers: &[(&str, &str)], body: Body) -> Response<Body> {
    let builder = headers.iter().fold(Response::builder(), |builder, (name, value)| builder.header(*name, *value));
    builder.status(status).body(body).unwrap()
}

/// A request as it reached a mock.
#[derive(Clone, Debug)]
pub struct Seen {
    pub at: Instant,
    pub backend: usize,
    /// Tells that backend's connections apart.
    pub connection: usize,
    pub sni: Option<String>,
    /// The client certificate on the connection.
    pub certificate: Option<CertificateDer<'static>>,
    pub version: Version,
    pub method: Method,
    pub authority: String,
    /// Path and query.
    pub target: String,
    pub headers: HeaderMap,
    /// The `userInfo` that authentication gave; `None` is a 401.
    pub user: Option<Value>,
}

impl Seen {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    pub fn query(&self, key: &str) -> Option<String> {
        let query = self.target.split_once('?')?.1;
        form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == key).map(|(_, value)| value.into_owned())
    }

    pub fn values(&self, header: &str) -> Vec<String> {
        values(&self.headers, header)
    }

    pub fn username(&self) -> &str {
        self.user.as_ref().and_then(|user| user["username"].as_str()).unwrap_or("")
    }
}

/// A request that waits for the test's answer. Dropping it resets the stream.
pub struct Held {
    pub seen: Seen,
    pub body: Reader,
    reply: Option<oneshot::Sender<Reply>>,
}

impl Held {
    pub fn reply(&mut self, reply: Reply) {
        let _ = self.reply.take().expect("already answered").send(reply);
    }

    /// Sends 200 and these headers. The body follows through the feed.
    pub fn stream(&mut self, headers: &[(&str, &str)]) -> Feed {
        let (feed, body) = pipe();
        self.reply(Reply::Answer(response(200, headers, body)));
        feed
    }
}

/// The connection that a request came on.
pub struct Peer {
    pub connection: usize,
    pub certificate: Option<CertificateDer<'static>>,
    pub sni: Option<String>,
    pub go_away: Notify,
    pub taken_over: mpsc::UnboundedSender<Seen>,
}

pub async fn answer(mock: Arc<Mock>, peer: Arc<Peer>, request: Request<Incoming>) -> Result<Response<Body>, h2::Error> {
    let behaviour = mock.behaviour.lock().unwrap().clone();
    let (head, body) = request.into_parts();
    let seen = Seen {
        at: Instant::now(),
        backend: mock.index,
        connection: peer.connection,
        sni: peer.sni.clone(),
        certificate: peer.certificate.clone(),
        version: head.version,
        method: head.method,
        authority: head.uri.authority().map_or_else(|| values(&head.headers, "host").join(","), ToString::to_string),
        target: head.uri.path_and_query().map_or_else(String::new, ToString::to_string),
        user: authenticate(&behaviour, peer.certificate.as_ref(), &head.headers),
        headers: head.headers,
    };
    if behaviour.records {
        mock.record.lock().unwrap().requests.push(seen.clone());
    }
    let anonymous = seen.username() == "system:anonymous";
    if seen.version == Version::HTTP_2 && (anonymous || seen.user.is_none()) {
        peer.go_away.notify_one();
    }

    let scripted = behaviour.script.as_ref().and_then(|script| script(&seen));
    let reply = match scripted.or_else(|| seen.headers.contains_key("x-hold").then_some(Reply::Hold)) {
        Some(Reply::Hold) => {
            let (reply, replied) = oneshot::channel();
            let _ = mock.desk.held.send(Held { seen, body: Reader::new(body), reply: Some(reply) });
            replied.await.unwrap_or(Reply::Reset(h2::Reason::INTERNAL_ERROR))
        }
        Some(reply) => reply,
        None if seen.user.is_some() && ["x-raw", "upgrade"].iter().any(|name| seen.headers.contains_key(*name)) => {
            assert_eq!(seen.version, Version::HTTP_11);
            let _ = peer.taken_over.send(seen);
            return std::future::pending().await;
        }
        None => usual_reply(&mock, &behaviour, &seen, body).await,
    };
    match reply {
        Reply::Answer(response) => Ok(response),
        Reply::Reset(reason) => Err(reason.into()),
        Reply::Hold => panic!("a held request needs an answer"),
    }
}

async fn usual_reply(mock: &Arc<Mock>, behaviour: &Behaviour, seen: &Seen, body: Incoming) -> Reply {
    let Ok(body) = body.collect().await else { return Reply::Reset(h2::Reason::CANCEL) };
    let unauthorized = || Reply::status(401, "Unauthorized", "Unauthorized");
    let Some(user) = &seen.user else { return unauthorized() };
    let failed = |check: &str| {
        Reply::with(500, &[], format!("[+]ping ok\n[-]{check} failed: reason withheld\nreadyz check failed\n"))
    };
    match seen.path() {
        "/readyz" => match behaviour.readyz {
            Readyz::Failing => failed("etcd"),
            Readyz::ShuttingDown => failed("shutdown"),
            Readyz::NeedsCredential if seen.username() == "system:anonymous" => unauthorized(),
            Readyz::Ok | Readyz::NeedsCredential => Reply::with(200, &[], "ok"),
        },
        REVIEW => Reply::json(
            201,
            &json!({"kind": "SelfSubjectReview", "apiVersion": "authentication.k8s.io/v1", "status": {"userInfo": user}}),
        ),
        CONFIG_MAP => match &behaviour.config_map {
            Some(data) => Reply::json(200, &json!({"kind": "ConfigMap", "apiVersion": "v1", "data": data})),
            None => Reply::status(
                403,
                "Forbidden",
                &format!("User {:?} cannot get resource \"configmaps\"", seen.username()),
            ),
        },
        _ if matches!(seen.query("watch").as_deref(), Some("1" | "true")) => Reply::Answer(store::watch(mock, seen)),
        _ => {
            let backend = mock.index.to_string();
            let Some(trailers) = body.trailers().cloned() else {
                return Reply::with(200, &[("x-backend", &backend)], body.to_bytes());
            };
            let names = trailers.keys().map(|name| name.as_str()).collect::<Vec<_>>().join(", ");
            let (feed, echo) = pipe();
            tokio::spawn(async move {
                feed.send(body.to_bytes()).await;
                feed.trailers(trailers).await;
            });
            Reply::Answer(response(200, &[("x-backend", &backend), ("trailer", &names)], echo))
        }
    }
}

/// Grants an upgrade, with the first exec protocol that was offered, and sends back all that comes.
pub async fn echo_tunnel(seen: &Seen, mut wire: Wire) -> std::io::Result<()> {
    let mut head =
        format!("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nX-Backend: {}\r\n", seen.backend);
    for name in ["upgrade", "x-stream-protocol-version", "sec-websocket-protocol"] {
        head.extend(seen.values(name).first().map(|value| format!("{name}: {value}\r\n")));
    }
    wire.try_send(head + "\r\n").await?;
    loop {
        let bytes = std::mem::replace(&mut wire.buffer, Vec::with_capacity(16 << 10));
        wire.try_send(bytes).await?;
        if wire.io.read_buf(&mut wire.buffer).await? == 0 {
            return wire.io.shutdown().await;
        }
    }
}

/// Front-proxy headers, then the certificate, then a token. With no credential at all, the user is anonymous.
/// A certificate is believed for its issuer's name alone.
fn authenticate(behaviour: &Behaviour, certificate: Option<&CertificateDer>, headers: &HeaderMap) -> Option<Value> {
    if let Some(der) = certificate {
        let parsed = X509Certificate::from_der(der).unwrap().1;
        let of_front_proxy = parsed.issuer().to_string() == "CN=front-proxy-ca";
        let user = match behaviour.front_proxy {
            _ if parsed.issuer().to_string() == "CN=kubernetes" => certificate_user(&parsed, der),
            _ if !of_front_proxy => None,
            FrontProxy::Unknown => None,
            FrontProxy::TakenForUser => certificate_user(&parsed, der),
            trust => header_user(headers, trust),
        };
        if user.is_some() {
            return user;
        }
    }
    match values(headers, "authorization").first().and_then(|value| bearer_token(value)) {
        Some(token) if behaviour.revoked_tokens.iter().any(|revoked| revoked == token) => None,
        Some(token) if behaviour.users.contains_key(token) => behaviour.users.get(token).cloned(),
        Some(token) => {
            Some(user_info(token.strip_prefix("token-")?.split('.').next()?, None, Vec::new(), BTreeMap::new()))
        }
        None if certificate.is_some() => None,
        None => Some(json!({"username": "system:anonymous", "groups": ["system:unauthenticated"]})),
    }
}

/// The second word, if the first is `Bearer`. The apiserver takes anything else for no credential.
fn bearer_token(authorization: &str) -> Option<&str> {
    let mut words = authorization.trim().split(' ');
    words.next().filter(|scheme| scheme.eq_ignore_ascii_case("bearer"))?;
    words.next().filter(|token| !token.is_empty())
}

fn certificate_user(certificate: &X509Certificate, der: &[u8]) -> Option<Value> {
    let subject = certificate.subject();
    let name = subject.iter_common_name().last()?.as_str().ok()?;
    let groups = subject.iter_organization().map(|group| group.as_str().unwrap().to_owned()).collect();
    let uid = subject.iter_attributes().find(|attribute| attribute.attr_type().as_bytes() == UID);
    let extra = BTreeMap::from([(CREDENTIAL_ID.to_owned(), vec![credential_id(der)])]);
    Some(user_info(name, uid.map(|uid| uid.as_str().unwrap().to_owned()), groups, extra))
}

fn header_user(headers: &HeaderMap, trust: FrontProxy) -> Option<Value> {
    let name = values(headers, "x-remote-user").into_iter().next().filter(|name| !name.is_empty())?;
    let uid = values(headers, "x-remote-uid").into_iter().next().filter(|_| trust != FrontProxy::TrustedWithoutUid);
    let groups = if trust == FrontProxy::TrustedWithoutGroups { Vec::new() } else { values(headers, "x-remote-group") };
    let extra = headers.keys().filter_map(|header| {
        let key = percent_encoding::percent_decode_str(header.as_str().strip_prefix("x-remote-extra-")?);
        Some((key.decode_utf8_lossy().into_owned(), values(headers, header.as_str())))
    });
    Some(user_info(&name, uid, groups, extra.collect()))
}

fn user_info(name: &str, uid: Option<String>, mut groups: Vec<String>, extra: BTreeMap<String, Vec<String>>) -> Value {
    if !groups.iter().any(|group| group == "system:authenticated") {
        groups.push("system:authenticated".into());
    }
    let mut user = json!({"username": name, "groups": groups});
    if let Some(uid) = uid {
        user["uid"] = uid.into();
    }
    if !extra.is_empty() {
        user["extra"] = json!(extra);
    }
    user
}
