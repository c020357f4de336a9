//! Routes each request to its handler.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::json;

use super::auth::UserInfo;
use super::reply::{self, ApiError, ApiResult};
use super::request::{ApiRequest, QueryParams, body};
use super::resource::{ObjectKey, ResourceKind};
use super::store::Store;
use super::{discovery, exec, pod, port_forward, read, write};

pub(crate) async fn route(user: UserInfo, request: ApiRequest, store: &Arc<Store>) -> ApiResult {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let path: Vec<_> = uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    let reads = matches!(method, Method::GET | Method::HEAD);
    match path[..] {
        ["readyz" | "livez" | "healthz"] if reads => Ok(reply::full(reply::TEXT, "ok")),
        ["version"] if reads => Ok(reply::json(StatusCode::OK, &discovery::version())),
        _ if user.is_anonymous() => {
            let message = format!("forbidden: User {:?} cannot {method} path {:?}", user.username, uri.path());
            Err(ApiError::new(StatusCode::FORBIDDEN, "Forbidden", message))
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
            store.get(&ObjectKey::new(ResourceKind::Pods, namespace, name))?;
            match subresource {
                "log" if reads => pod::logs(&QueryParams::of(&request)),
                "exec" => exec::start(request),
                "portforward" => port_forward::start(request),
                _ => Err(unknown()),
            }
        }
        ["api", "v1", "namespaces", namespace, plural] => collection(request, store, plural, Some(namespace)).await,
        ["api", "v1", "namespaces", namespace, plural, name] => {
            item(request, store, ObjectKey::new(ResourceKind::named(plural).ok_or_else(unknown)?, namespace, name))
                .await
        }
        ["api", "v1", "namespaces", name] => {
            item(request, store, ObjectKey::new(ResourceKind::Namespaces, "", name)).await
        }
        ["api", "v1", plural] => collection(request, store, plural, None).await,
        _ if reads => Ok(reply::json(StatusCode::OK, &discovery::document(&path).ok_or_else(unknown)?)),
        _ => Err(unknown()),
    }
}

async fn collection(request: ApiRequest, store: &Arc<Store>, plural: &str, namespace: Option<&str>) -> ApiResult {
    match (request.method(), ResourceKind::named(plural).ok_or_else(unknown)?, namespace) {
        (&Method::GET | &Method::HEAD, resource, _) => read::list(&request, store, resource, namespace),
        (&Method::POST, ResourceKind::ConfigMaps, Some(namespace)) => write::create(request, store, namespace).await,
        _ => Err(not_allowed()),
    }
}

async fn item(request: ApiRequest, store: &Store, key: ObjectKey) -> ApiResult {
    match (request.method(), key.resource) {
        (&Method::GET | &Method::HEAD, _) => read::get(&request, store, &key),
        (&Method::PUT, ResourceKind::ConfigMaps) => write::replace(request, store, &key).await,
        (&Method::PATCH, ResourceKind::ConfigMaps) => write::patch(request, store, &key).await,
        (&Method::DELETE, ResourceKind::ConfigMaps) => write::delete(request, store, &key).await,
        _ => Err(not_allowed()),
    }
}

fn unknown() -> ApiError {
    ApiError::not_found("the demo's stand-in apiservers do not serve this path")
}

fn not_allowed() -> ApiError {
    let message = "the demo's stand-in apiservers let you create, change and delete ConfigMaps, and nothing else";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
}
