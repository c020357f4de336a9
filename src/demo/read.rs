//! Get and list, as objects or as a Table. The stand-ins answer in JSON, which every client accepts.

use http::StatusCode;
use http::header::ACCEPT;

use super::api::{Query, Request};
use super::reply::{self, Answer};
use super::resource::{Key, Resource};
use super::selector::Selector;
use super::store::Store;
use super::watch::Watch;

#[derive(Clone, Copy)]
pub enum View {
    Objects,
    Table,
}

impl View {
    fn of(request: &Request) -> Self {
        let accept = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
        if accept.is_some_and(|accept| accept.contains("as=Table")) { Self::Table } else { Self::Objects }
    }
}

pub fn get(request: &Request, store: &Store, key: &Key) -> Answer {
    let object = store.get(key)?;
    Ok(match View::of(request) {
        View::Objects => reply::json(StatusCode::OK, &object.value),
        View::Table => reply::json(StatusCode::OK, &key.resource.table(object.version, [&object.value])),
    })
}

pub fn list(request: &Request, store: &Store, resource: Resource, namespace: Option<&str>) -> Answer {
    let (query, view) = (Query::of(request), View::of(request));
    let selector = Selector::new(resource, namespace, &query)?;
    if query.flag("watch") {
        return Ok(reply::stream(reply::JSON, Watch::new(store, selector, view, &query)?.into_stream()));
    }
    let state = store.follow();
    let state = state.borrow();
    let objects = state.objects().filter(|object| selector.matches(object));
    Ok(match view {
        View::Table => reply::json(StatusCode::OK, &resource.table(state.version, objects.map(|object| &object.value))),
        View::Objects => {
            let items = objects.map(|object| object.json.as_str()).collect::<Vec<_>>().join(",");
            let (kind, version) = (resource.kind(), state.version);
            let head = format!(r#""kind":"{kind}List","apiVersion":"v1","metadata":{{"resourceVersion":"{version}"}}"#);
            reply::whole(reply::JSON, format!("{{{head},\"items\":[{items}]}}\n"))
        }
    })
}
