//! Create, replace, patch and delete, of ConfigMaps.

use std::collections::BTreeMap;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::protobuf;
use super::reply::{self, ApiError, ApiResult};
use super::request::{self, ApiRequest, QueryParams};
use super::resource::{ObjectKey, ResourceKind};
use super::store::{Object, Store, WriteOp, not_found};

type Strings = Option<BTreeMap<String, String>>;

/// The fields that the stand-ins keep.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigMap {
    metadata: ConfigMapMetadata,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Strings,
    #[serde(skip_serializing_if = "Option::is_none")]
    binary_data: Strings,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigMapMetadata {
    name: String,
    #[serde(skip_serializing)]
    generate_name: String,
    resource_version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Strings,
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Strings,
}

pub(crate) async fn create(request: ApiRequest, store: &Store, namespace: &str) -> ApiResult {
    let (dry_run, value) = read(request).await?;
    let new = ConfigMap::of(value)?;
    let name = match &new.metadata {
        ConfigMapMetadata { name, generate_name, .. } if name.is_empty() && !generate_name.is_empty() => {
            format!("{generate_name}{:05x}", fastrand::u32(..1 << 20))
        }
        ConfigMapMetadata { name, .. } => name.clone(),
    };
    if !is_name(&name) {
        let message = "metadata.name must be 1 to 253 of a-z, 0-9, '-' and '.', with a letter or digit at each end";
        return Err(ApiError::bad_request(message));
    }
    store.get(&ObjectKey::new(ResourceKind::Namespaces, "", namespace))?;
    let created =
        store.write(&ObjectKey::new(ResourceKind::ConfigMaps, namespace, &name), dry_run, |old| match old {
            Some(_) => {
                Err(ApiError::new(StatusCode::CONFLICT, "AlreadyExists", format!("configmaps {name:?} already exists")))
            }
            None => Ok(WriteOp::Put(json!(new))),
        })?;
    Ok(reply::json(StatusCode::CREATED, &created.value))
}

pub(crate) async fn replace(request: ApiRequest, store: &Store, key: &ObjectKey) -> ApiResult {
    let (dry_run, value) = read(request).await?;
    let replaced =
        store.write(key, dry_run, |old| ConfigMap::of(value)?.replacing(old.ok_or_else(|| not_found(key))?))?;
    Ok(reply::json(StatusCode::OK, &replaced.value))
}

/// A ConfigMap has no lists, so a strategic merge patch means the same as a plain one.
pub(crate) async fn patch(request: ApiRequest, store: &Store, key: &ObjectKey) -> ApiResult {
    let (dry_run, patch) = read(request).await?;
    if !patch.is_object() {
        return Err(ApiError::bad_request("the demo's stand-in apiservers know only merge patches"));
    }
    let patched = store.write(key, dry_run, |old| {
        let old = old.ok_or_else(|| not_found(key))?;
        ConfigMap::of(merge(old.value.clone(), patch))?.replacing(old)
    })?;
    Ok(reply::json(StatusCode::OK, &patched.value))
}

pub(crate) async fn delete(request: ApiRequest, store: &Store, key: &ObjectKey) -> ApiResult {
    // kubectl asks for a dry run in the body's DeleteOptions.
    let (dry_run, options) = read(request).await?;
    let deleted = store.write(key, dry_run || options["dryRun"][0].is_string(), |_| Ok(WriteOp::Delete))?;
    Ok(reply::json(StatusCode::OK, &deleted.value))
}

/// Whether the request is a dry run, and its body.
async fn read(request: ApiRequest) -> Result<(bool, Value), ApiError> {
    let dry_run = QueryParams::of(&request).get("dryRun").is_some();
    let body = request::body(request).await?;
    let value = match body.strip_prefix(protobuf::MAGIC) {
        Some(message) => {
            protobuf::to_json(message).ok_or_else(|| ApiError::bad_request("the body is not valid protobuf"))?
        }
        None if body.is_empty() => Value::Null,
        None => serde_json::from_slice(&body)
            .map_err(|error| ApiError::bad_request(format!("the body is not JSON: {error}")))?,
    };
    Ok((dry_run, value))
}

impl ConfigMap {
    fn of(value: Value) -> Result<Self, ApiError> {
        serde_json::from_value(value).map_err(|error| ApiError::bad_request(format!("not a ConfigMap: {error}")))
    }

    /// The write that replaces `old`, if the name and the resourceVersion allow it.
    fn replacing(self, old: &Object) -> Result<WriteOp, ApiError> {
        let ConfigMapMetadata { name, resource_version, .. } = &self.metadata;
        if *name != old.key.name {
            return Err(ApiError::bad_request("the object's name is not the one in the URL"));
        }
        if !resource_version.is_empty() && resource_version.parse() != Ok(old.version) {
            let message = format!("configmaps {name:?} has changed since you read it: read it again and retry");
            return Err(ApiError::new(StatusCode::CONFLICT, "Conflict", message));
        }
        Ok(WriteOp::Put(json!(self)))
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
