//! "Not here": answers by which an apiserver says that it has not acted, and that another may serve the request.

use std::sync::Arc;

use http::header::{ACCEPT, AUTHORIZATION, RETRY_AFTER, USER_AGENT};
use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use super::call::{Call, Phases, RelayedBody};
use crate::k8s::request::{RequestInfo, Responder, is_name_in_path};
use crate::k8s::status::{
    MAX_NOT_HERE_BYTES, has_passed_flow_control, is_cold_cache_answer, is_shutdown_answer, is_unserved_answer,
};
use crate::upstream::Backend;
use crate::upstream::timing::API_SERVICE_TIMEOUT;

/// With its CA bundle and managed fields.
const MAX_API_SERVICE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NotHere {
    ShuttingDown,
    /// A resource that it does not serve: a new API in an upgrade, or a CRD that it has not seen yet.
    Unserved,
    /// The resource's watch cache is not filled yet, as after a restart and at a CRD's first request.
    ColdCache,
}

impl NotHere {
    /// Whether the head allows it, so that the body is worth reading. Behind a `proxy` path, a pod could give any of
    /// these answers after it has acted.
    pub(super) fn is_possible(response: &Response<RelayedBody>, info: &RequestInfo) -> bool {
        match response.status() {
            StatusCode::NOT_FOUND => {
                info.responder == Responder::Apiserver && (info.non_resource_path().is_none() || info.is_discovery())
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                info.responder != Responder::Proxied && response.headers().contains_key(RETRY_AFTER)
            }
            _ => false,
        }
    }

    /// Only where `is_possible`. What it reads of the body is kept for the client.
    pub(super) async fn of(response: &mut Response<RelayedBody>, info: &RequestInfo) -> Option<Self> {
        let (status, body) = (response.status(), response.body_mut().peek(MAX_NOT_HERE_BYTES).await?);
        match status {
            StatusCode::NOT_FOUND => is_unserved_answer(&body).then_some(Self::Unserved),
            _ if !has_passed_flow_control(response) && is_shutdown_answer(status, &body) => Some(Self::ShuttingDown),
            _ => (info.is_plain_read() && is_cold_cache_answer(status, &body)).then_some(Self::ColdCache),
        }
    }
}

/// Whether sending the request again cannot repeat its effect. An aggregated API can give the apiserver's very words
/// after it has acted. Only the group's APIService tells whether there is one, and it is read as the client, who may
/// not be allowed to.
pub(super) async fn has_surely_not_acted(call: &Call, backend: &Arc<Backend>, phases: impl Phases) -> bool {
    let info = &call.context.info;
    if info.is_plain_read() || info.is_built_in() && info.non_resource_path().is_none() {
        return true;
    }
    let ask = async {
        let (group, version) = info.group_version().split_once('/')?;
        if !is_name_in_path(group) || !is_name_in_path(version) {
            return None;
        }
        let path = format!("/apis/apiregistration.k8s.io/v1/apiservices/{version}.{group}");
        let mut question = call.question(&path, &[AUTHORIZATION, USER_AGENT], backend.clone())?;
        question.head.headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        let mut response = question.ask(phases).await.ok()?.response;
        let object: Value = serde_json::from_slice(&response.body_mut().peek(MAX_API_SERVICE_BYTES).await?).ok()?;
        Some(match response.status() {
            StatusCode::OK => object["kind"] == "APIService" && object["spec"]["service"].is_null(),
            StatusCode::NOT_FOUND => object["details"]["kind"] == "apiservices",
            _ => false,
        })
    };
    timeout(API_SERVICE_TIMEOUT, ask).await == Ok(Some(true))
}
