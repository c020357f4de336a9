//! Create, replace, patch and delete, of ConfigMaps.

use std::collections::BTreeMap;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{self, Query, Request};
use super::protobuf;
use super::reply::{self, Answer, Status};
use super::resource::{Key, Resource};
use super::store::{Object, Store, Write, not_found};

type Strings = Option<BTreeMap<String, String>>;

/// The fields that the stand-ins keep.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigMap {
    metadata: Metadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Strings,
    #[serde(skip_serializing_if = "Option::is_none")]
    binary_data: Strings,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    #[serde(skip_serializing)]
    generate_name: String,
    resource_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Strings,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Strings,
}

pub async fn create(request: Request, store: &Store, namespace: &str) -> Answer {
    let (dry_run, value) = read(request).await?;
    let new = ConfigMap::of(value)?;
    let name = match &new.metadata {
        Metadata { name, generate_name, .. } if name.is_empty() && !generate_name.is_empty() => {
            format!("{generate_name}{:05x}", fastrand::u32(..1 << 20))
        }
        Metadata { name, .. } => name.clone(),
    };
    if !is_name(&name) {
        let message = "metadata.name must be 1 to 253 of a-z, 0-9, '-' and '.', with a letter or digit at each end";
        return Err(Status::bad_request(message));
    }
    store.get(&Key::new(Resource::Namespaces, "", namespace))?;
    let created = store.write(&Key::new(Resource::ConfigMaps, namespace, &name), dry_run, |old| match old {
        Some(_) => {
            Err(Status::new(StatusCode::CONFLICT, "AlreadyExists", format!("configmaps {name:?} already exists")))
        }
        None => Ok(Write::Put(json!(new))),
    })?;
    Ok(reply::json(StatusCode::CREATED, &created.value))
}

pub async fn replace(request: Request, store: &Store, key: &Key) -> Answer {
    let (dry_run, value) = read(request).await?;
    let replaced = store.write(key, dry_run, |old| ConfigMap::of(value)?.over(old.ok_or_else(|| not_found(key))?))?;
    Ok(reply::json(StatusCode::OK, &replaced.value))
}

/// A ConfigMap has no lists, so a strategic merge patch means the same as a plain one.
pub async fn patch(request: Request, store: &Store, key: &Key) -> Answer {
    let (dry_run, patch) = read(request).await?;
    if !patch.is_object() {
        return Err(Status::bad_request("the demo's stand-in apiservers know only merge patches"));
    }
    let patched = store.write(key, dry_run, |old| {
        let old = old.ok_or_else(|| not_found(key))?;
        ConfigMap::of(merge(old.value.clone(), patch))?.over(old)
    })?;
    Ok(reply::json(StatusCode::OK, &patched.value))
}

pub async fn delete(request: Request, store: &Store, key: &Key) -> Answer {
    // kubectl asks for a dry run in the body's DeleteOptions.
    let (dry_run, options) = read(request).await?;
    let deleted = store.write(key, dry_run || options["dryRun"][0].is_string(), |_| Ok(Write::Delete))?;
    Ok(reply::json(StatusCode::OK, &deleted.value))
}

/// Whether the request is a dry run, and its body.
async fn read(request: Request) -> Result<(bool, Value), Status> {
    let dry_run = Query::of(&request).get("dryRun").is_some();
    let body = api::body(request).await?;
    let value = match body.strip_prefix(protobuf::MAGIC) {
        Some(message) => {
            protobuf::to_json(message).ok_or_else(|| Status::bad_request("the body is not valid protobuf"))?
        }
        None if body.is_empty() => Value::Null,
        None => serde_json::from_slice(&body)
            .map_err(|error| Status::bad_request(format!("the body is not JSON: {error}")))?,
    };
    Ok((dry_run, value))
}

impl ConfigMap {
    fn of(value: Value) -> Result<Self, Status> {
        serde_json::from_value(value).map_err(|error| Status::bad_request(format!("not a ConfigMap: {error}")))
    }

    fn over(self, old: &Object) -> Result<Write, Status> {
        let Metadata { name, resource_version, .. } = &self.metadata;
        if *name != old.key.name {
            return Err(Status::bad_request("the object's name is not the one in the URL"));
        }
        if !resource_version.is_empty() && resource_version.parse() != Ok(old.version) {
            let message = format!("configmaps {name:?} has changed since you read it: read it again and retry");
            return Err(Status::new(StatusCode::CONFLICT, "Conflict", message));
        }
        Ok(Write::Put(json!(self)))
    }
}

/// RFC 7386. serde_json limits how deep a patch can nest.
fn merge(target: Value, patch: Value) -> Value {
    let Value::Object(patch) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = target { fields } else { serde_json::Map::new() };
    for (name, change) in patch {
        let old = fields.remove(&name).unwrap_or_default();
        if !change.is_null() {
            fields.insert(name, merge(old, change));
        }
    }
    Value::Object(fields)
}

fn is_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name.trim_matches(['-', '.']) == name
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}
