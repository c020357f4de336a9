//! Which code answers which request.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde_json::json;

use super::auth::User;
use super::reply::{self, Answer, Status};
use super::resource::{Key, Resource};
use super::store::Store;
use super::{discovery, exec, pod, port_forward, read, write};

pub type Request = http::Request<Incoming>;

/// A real apiserver's limit.
const BODY_BYTES: usize = 3 << 20;

pub async fn answer(user: User, request: Request, store: &Arc<Store>) -> Answer {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let path: Vec<_> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    let reads = matches!(method, Method::GET | Method::HEAD);
    match path[..] {
        ["readyz" | "livez" | "healthz"] if reads => Ok(reply::whole(reply::TEXT, "ok")),
        ["version"] if reads => Ok(reply::json(StatusCode::OK, &discovery::version())),
        _ if user.is_anonymous() => {
            let message = format!("forbidden: User {:?} cannot {method} path {:?}", user.username, uri.path());
            Err(Status::new(StatusCode::FORBIDDEN, "Forbidden", message))
        }
        ["apis", "authentication.k8s.io", "v1", "selfsubjectreviews"] if method == Method::POST => {
            body(request).await?;
            let review = json!({
                "kind": "SelfSubjectReview", "apiVersion": "authentication.k8s.io/v1", "metadata": {},
                "status": { "userInfo": user },
            });
            Ok(reply::json(StatusCode::CREATED, &review))
        }
        ["api", "v1", "namespaces", namespace, "pods", name, subresource] => {
            store.get(&Key::new(Resource::Pods, namespace, name))?;
            match subresource {
                "log" if reads => pod::logs(&Query::of(&request)),
                "exec" => exec::start(request),
                "portforward" => port_forward::start(request),
                _ => Err(unknown()),
            }
        }
        ["api", "v1", "namespaces", namespace, plural] => collection(request, store, plural, Some(namespace)).await,
        ["api", "v1", "namespaces", namespace, plural, name] => {
            item(request, store, Key::new(Resource::named(plural).ok_or_else(unknown)?, namespace, name)).await
        }
        ["api", "v1", "namespaces", name] => item(request, store, Key::new(Resource::Namespaces, "", name)).await,
        ["api", "v1", plural] => collection(request, store, plural, None).await,
        _ if reads => Ok(reply::json(StatusCode::OK, &discovery::document(&path).ok_or_else(unknown)?)),
        _ => Err(unknown()),
    }
}

async fn collection(request: Request, store: &Arc<Store>, plural: &str, namespace: Option<&str>) -> Answer {
    match (request.method(), Resource::named(plural).ok_or_else(unknown)?, namespace) {
        (&Method::GET | &Method::HEAD, resource, _) => read::list(&request, store, resource, namespace),
        (&Method::POST, Resource::ConfigMaps, Some(namespace)) => write::create(request, store, namespace).await,
        _ => Err(not_allowed()),
    }
}

async fn item(request: Request, store: &Store, key: Key) -> Answer {
    match (request.method(), key.resource) {
        (&Method::GET | &Method::HEAD, _) => read::get(&request, store, &key),
        (&Method::PUT, Resource::ConfigMaps) => write::replace(request, store, &key).await,
        (&Method::PATCH, Resource::ConfigMaps) => write::patch(request, store, &key).await,
        (&Method::DELETE, Resource::ConfigMaps) => write::delete(request, store, &key).await,
        _ => Err(not_allowed()),
    }
}

fn unknown() -> Status {
    Status::not_found("the demo's stand-in apiservers do not serve this path")
}

fn not_allowed() -> Status {
    let message = "the demo's stand-in apiservers let you create, change and delete ConfigMaps, and nothing else";
    Status::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
}

pub async fn body(request: Request) -> Result<Bytes, Status> {
    match Limited::new(request.into_body(), BODY_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(Status::too_large(format!("limit is {BODY_BYTES} bytes"))),
        Err(error) => Err(Status::bad_request(format!("cannot read the body: {error}"))),
    }
}

/// A request's parameters.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(request: &Request) -> Self {
        Self(form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, Status> {
        let number = self.get(name).filter(|value| !value.is_empty()).map(str::parse).transpose();
        number.map_err(|_| Status::bad_request(format!("{name} is not a number in range")))
    }
}
