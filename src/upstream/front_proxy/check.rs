//! Proves that a backend believes our front-proxy headers, and reads what else it believes.
//!
//! A SelfSubjectReview shows the most, but admission control can fail it and Priority and Fairness can hold it. Then
//! requests for `/livez`, which pass through neither, prove at least that the apiserver takes the user's name from us.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::Full;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::k8s::identity::{CREDENTIAL_ID_KEY, User};
use crate::k8s::review::{IMPERSONATION, LIVEZ, REVIEW, REVIEWS, UserInfo};
use crate::net::spawn_task;
use crate::upstream::dial::reported;
use crate::upstream::process::Sentinel;
use crate::upstream::session::{OWN_USER, ProbeSession, ProbeTarget, WholeResponse, stays_open};
use crate::upstream::settings::PoolSettings;
use crate::upstream::timing::{CHECK_STEP_TIMEOUT, SENTINEL_KEEP_ALIVE};
use crate::upstream::trust::{ClientCas, Trust};

const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

const FLAGS: &str = "start the apiserver with --requestheader-client-ca-file set to the CA of front_proxy.cert, \
    --requestheader-allowed-names including that certificate's common name, \
    --requestheader-username-headers=X-Remote-User and --requestheader-group-headers=X-Remote-Group";
const IGNORES_GROUPS: &str = "it ignores X-Remote-Group";
const IGNORES_EXTRAS: &str = "the apiserver ignores X-Remote-Extra-*, so the audit log lacks a certificate's \
    credential id; fix: --requestheader-extra-headers-prefix=X-Remote-Extra-";
const FORBIDDEN: &str = "cannot read the ConfigMap kube-system/extension-apiserver-authentication, so certificate users' \
    requests keep only standard headers, and client_ca is trusted as it is; fix: kubectl -n kube-system create \
    rolebinding apilb --role=extension-apiserver-authentication-reader --user=system:apilb";
const EXTRA_CA: &str = "client_ca holds a CA that the apiserver's --client-ca-file lacks, and certificates from it are \
    refused; fix: make the two files the same";
const NO_SENTINEL: &str = "the backend closes its connections after each answer, so only the probes can tell that it \
    restarted and must pass the front-proxy check again; fix: list the apiservers themselves as backends";

/// What the backend was shown to take from our headers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    NameAndGroups,
    Name,
    /// `why` has the cause and the fix.
    Refused {
        why: Arc<str>,
        for_groups: bool,
    },
}

pub(crate) enum ConfigMapRead {
    Read(Trust),
    Forbidden,
    Unanswered,
}

pub(crate) struct CheckResult {
    pub proof: Proof,
    pub config_map: ConfigMapRead,
    /// It forbade even the review, as an apiserver does before it has read its RBAC rules.
    pub may_be_starting: bool,
    /// `None` without a review.
    pub ignores_uid: Option<bool>,
    pub warnings: Vec<String>,
    pub sentinel: Option<Sentinel>,
}

/// Why a backend gave no verdict either way.
type Inconclusive = String;

struct Checker<'a> {
    settings: &'a PoolSettings,
    target: &'a ProbeTarget,
    /// The made-up user's name.
    name: String,
}

/// A response, with its connection and a second descriptor for that if it stays open.
struct Answered {
    response: WholeResponse,
    connection: Option<(ProbeSession, OwnedFd)>,
}

/// `optional_timeout` is for the review and the ConfigMap, which a verdict can do without.
pub(crate) async fn check(
    settings: &PoolSettings,
    target: &ProbeTarget,
    optional_timeout: Duration,
) -> Result<CheckResult, Inconclusive> {
    let nonce = format!("apilb-check-{:016x}", fastrand::u64(..));
    let checker = Checker { settings, target, name: format!("{nonce}-user") };
    let mut result = checker.prove(&nonce, optional_timeout).await?;
    if let Proof::Refused { .. } = result.proof {
        return Ok(result);
    }
    result.config_map = checker.read_config_map(optional_timeout).await;
    match (&result.config_map, &settings.config.client_ca) {
        (ConfigMapRead::Unanswered, _) => {}
        (ConfigMapRead::Forbidden, _) => result.warnings.push(FORBIDDEN.into()),
        (ConfigMapRead::Read(trust), _) if result.proof == Proof::Name && !trust.lists_header("X-Remote-Group") => {
            return Ok(CheckResult::new(checker.refused(IGNORES_GROUPS), None));
        }
        (ConfigMapRead::Read(Trust { client_cas: ClientCas::Some(theirs), .. }), Some(ours)) if theirs.covers(ours) => {
        }
        (ConfigMapRead::Read(_), _) => result.warnings.push(EXTRA_CA.into()),
    }
    // Its connection was the first, so if that is still open, one process gave all the answers.
    result.sentinel.take_if(|sentinel| sentinel.has_closed());
    if result.sentinel.is_none() {
        result.warnings.push(NO_SENTINEL.into());
    }
    Ok(result)
}

impl CheckResult {
    fn new(proof: Proof, sentinel: Option<Sentinel>) -> Self {
        let sentinel = if let Proof::Refused { .. } = proof { None } else { sentinel };
        let config_map = ConfigMapRead::Unanswered;
        Self { proof, config_map, may_be_starting: false, ignores_uid: None, warnings: Vec::new(), sentinel }
    }
}

impl Checker<'_> {
    async fn prove(&self, nonce: &str, review_timeout: Duration) -> Result<CheckResult, Inconclusive> {
        let group = format!("{nonce}-group");
        let user = User::new(&self.name, std::slice::from_ref(&group), Some(nonce), Some(nonce));
        let mut review = get(REVIEWS, Some(&user.map_err(|error| error.to_string())?));
        (*review.method_mut(), *review.body_mut()) = (Method::POST, Full::from(REVIEW));
        review.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let Some(Answered { response, connection }) = self.ask(review, review_timeout).await? else {
            return self.prove_name().await;
        };
        let json: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let info = &json["status"]["userInfo"];
        if !(response.status().is_success() && info["username"].is_string()) {
            // An admission webhook chooses its own code, so a 401 here shows nothing yet.
            let (StatusCode::FORBIDDEN, Some(proof)) = (response.status(), self.proof_in_refusal(&response)) else {
                return self.prove_name().await;
            };
            return Ok(CheckResult { may_be_starting: true, ..CheckResult::new(proof, self.sentinel(connection)) });
        }
        if info["username"] != self.name {
            let why = format!("it took us for {:.100}", info["username"].to_string());
            return Ok(CheckResult::new(self.refused(&why), None));
        }
        if !lists(&info["groups"], &group) {
            return Ok(CheckResult::new(self.refused(IGNORES_GROUPS), None));
        }
        let mut result = CheckResult::new(Proof::NameAndGroups, self.sentinel(connection));
        result.ignores_uid = Some(info["uid"] != nonce);
        if !lists(&info["extra"][CREDENTIAL_ID_KEY], nonce) {
            result.warnings.push(IGNORES_EXTRAS.into());
        }
        Ok(result)
    }

    /// If our certificate is turned away without the name and let in with it, the name is what the apiserver goes by.
    async fn prove_name(&self) -> Result<CheckResult, Inconclusive> {
        let user = User::new(&self.name, &[], None, None).map_err(|error| error.to_string())?;
        let Answered { response: named, connection } = self.must_ask(get(LIVEZ, Some(&user))).await?;
        let proof = match (self.proof_in_refusal(&named), named.status().as_u16()) {
            (Some(proof), _) => proof,
            // 500 is a failing health check, which is past authentication. A shutdown's 429 is not.
            (None, 200 | 500) => match self.must_ask(get(LIVEZ, None)).await?.response.status() {
                StatusCode::UNAUTHORIZED => Proof::Name,
                _ => self.prove_name_by_impersonation(&user).await?,
            },
            (None, status) => return Err(format!("it gave no review, and {LIVEZ} answered {status}")),
        };
        Ok(CheckResult::new(proof, self.sentinel(connection)))
    }

    /// For an apiserver that lets our certificate in by itself too. A refused impersonation quotes who asked for it.
    async fn prove_name_by_impersonation(&self, user: &User) -> Result<Proof, Inconclusive> {
        let mut request = get(LIVEZ, Some(user));
        request.headers_mut().extend([IMPERSONATION]);
        let response = self.must_ask(request).await?.response;
        let unproved = || format!("it gave no review, and its {} to {LIVEZ} names no user", response.status().as_u16());
        self.proof_in_refusal(&response).ok_or_else(unproved)
    }

    /// What a 401, or an authorizer's 403, shows. An admission policy's 403 names no user, and shows nothing.
    fn proof_in_refusal(&self, response: &WholeResponse) -> Option<Proof> {
        let json: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        match (response.status(), UserInfo::of_refusal(&json).map(|user| user.name)) {
            (StatusCode::UNAUTHORIZED, _) => Some(self.refused("it answered 401 to our test of the headers")),
            (StatusCode::FORBIDDEN, Some(user)) if *user == self.name => Some(Proof::Name),
            (StatusCode::FORBIDDEN, Some(user)) => {
                Some(self.refused(&format!("it took us for {:.100}", format!("{user:?}"))))
            }
            _ => None,
        }
    }

    async fn read_config_map(&self, limit: Duration) -> ConfigMapRead {
        match self.ask(get(CONFIG_MAP, Some(&User::named(OWN_USER))), limit).await {
            Ok(Some(Answered { response, .. })) => match response.status() {
                StatusCode::OK => Trust::parse(response.body()).map_or(ConfigMapRead::Forbidden, ConfigMapRead::Read),
                StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => ConfigMapRead::Forbidden,
                _ => ConfigMapRead::Unanswered,
            },
            Ok(None) | Err(_) => ConfigMapRead::Unanswered,
        }
    }

    async fn must_ask(&self, request: Request<Full<Bytes>>) -> Result<Answered, Inconclusive> {
        self.ask(request, CHECK_STEP_TIMEOUT)
            .await?
            .ok_or_else(|| format!("it gave no review, and no answer to {LIVEZ}"))
    }

    /// Asks on a new connection with the front-proxy certificate. `None` if that opens, but no answer comes in `limit`.
    async fn ask(&self, request: Request<Full<Bytes>>, limit: Duration) -> Result<Option<Answered>, Inconclusive> {
        let Self { settings, target, .. } = self;
        let dialer = &settings.dialers.front_proxy.as_ref().ok_or("the pool has no front_proxy")?.http1;
        let stream = timeout(CHECK_STEP_TIMEOUT, target.connect_tls(settings, dialer)).await;
        let stream =
            stream.map_err(|_| format!("no connection in {CHECK_STEP_TIMEOUT:?}"))?.map_err(|why| why.to_string())?;
        let socket = stream.get_ref().0.stream().as_fd().try_clone_to_owned().map_err(|error| error.to_string())?;
        let mut session = ProbeSession::start(stream).await.map_err(|failure| failure.to_string())?;
        match timeout(limit, session.fetch(target, request)).await {
            Ok(Ok(response)) => {
                Ok(Some(Answered { connection: stays_open(&response).then_some((session, socket)), response }))
            }
            Ok(Err(error)) => match dialer.explain(&error, target.address, &settings.server_name(&target.name)) {
                Some(failure) => Err(reported(failure).to_string()),
                None => Ok(None),
            },
            Err(_) => Ok(None),
        }
    }

    fn sentinel(&self, connection: Option<(ProbeSession, OwnedFd)>) -> Option<Sentinel> {
        let ((mut session, socket), target) = (connection?, self.target.clone());
        let keep_alive = async move {
            loop {
                sleep(SENTINEL_KEEP_ALIVE).await;
                if session.fetch(&target, get(LIVEZ, Some(&User::named(OWN_USER)))).await.is_err() {
                    return;
                }
            }
        };
        Some(Sentinel { socket, _keep_alive: spawn_task(keep_alive) })
    }

    fn refused(&self, why: &str) -> Proof {
        let address = self.target.address;
        let for_groups = why == IGNORES_GROUPS;
        let why = format!("the apiserver at {address} does not accept apilb as a front proxy ({why}); fix: {FLAGS}");
        Proof::Refused { why: why.into(), for_groups }
    }
}

fn get(path: &'static str, user: Option<&User>) -> Request<Full<Bytes>> {
    let mut request = Request::default();
    *request.uri_mut() = Uri::from_static(path);
    if let Some(user) = user {
        user.add_headers(request.headers_mut());
    }
    request
}

fn lists(array: &Value, wanted: &str) -> bool {
    array.as_array().is_some_and(|values| values.iter().any(|value| value == wanted))
}
