//! Get and list, as objects or as a Table. The stand-ins answer in JSON, which every client accepts.

use http::StatusCode;

use super::reply::{self, ApiResult};
use super::request::{ApiRequest, QueryParams, ResponseFormat};
use super::resource::{ObjectKey, ResourceKind};
use super::selector::Selector;
use super::store::Store;
use super::watch::Watcher;

pub(crate) fn get(request: &ApiRequest, store: &Store, key: &ObjectKey) -> ApiResult {
    let object = store.get(key)?;
    Ok(match ResponseFormat::of(request) {
        ResponseFormat::Objects => reply::json(StatusCode::OK, &object.value),
        ResponseFormat::Table => reply::json(StatusCode::OK, &key.resource.table(object.version, [&object.value])),
    })
}

pub(crate) fn list(request: &ApiRequest, store: &Store, resource: ResourceKind, namespace: Option<&str>) -> ApiResult {
    let (query, view) = (QueryParams::of(request), ResponseFormat::of(request));
    let selector = Selector::new(resource, namespace, &query)?;
    if query.flag("watch") {
        return Ok(reply::stream(reply::JSON, Watcher::new(store, selector, view, &query)?.into_stream()));
    }
    let state = store.subscribe();
    let state = state.borrow();
    let objects = state.objects().filter(|object| selector.matches(object));
    Ok(match view {
        ResponseFormat::Table => {
            reply::json(StatusCode::OK, &resource.table(state.version, objects.map(|object| &object.value)))
        }
        ResponseFormat::Objects => {
            let items = objects.map(|object| object.json.as_str()).collect::<Vec<_>>().join(",");
            let (kind, version) = (resource.kind(), state.version);
            let head = format!(r#""kind":"{kind}List","apiVersion":"v1","metadata":{{"resourceVersion":"{version}"}}"#);
            reply::full(reply::JSON, format!("{{{head},\"items\":[{items}]}}\n"))
        }
    })
}
