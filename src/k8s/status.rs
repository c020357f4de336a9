//! Status objects: the form in which Kubernetes clients expect an error.

use http::{Method, Response, StatusCode};
use serde_json::json;

/// The answers that this file recognises are no longer, even with a conversion webhook's error quoted.
pub(crate) const MAX_NOT_HERE_BYTES: usize = 8192;

/// Whether Priority and Fairness has seen the request, which it does after authentication and after a shutdown's refusals.
pub(crate) fn has_passed_flow_control<B>(response: &Response<B>) -> bool {
    response.headers().contains_key("x-kubernetes-pf-flowschema-uid")
}

/// Whether the apiserver must have authenticated a request to give this answer. Go's server answers `OPTIONS *` itself,
/// and the CORS filter a preflight, before that. Most errors can come from before it too.
pub(crate) fn has_passed_authentication<B>(method: &Method, response: &Response<B>) -> bool {
    let status = response.status();
    let is_success = status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
    method != Method::OPTIONS && (is_success || has_passed_flow_control(response))
}

/// Whether this is one of the two answers that a stopping apiserver gives in place of handling a request: the 429 with
/// `--shutdown-send-retry-after`, and the 503 without.
pub(crate) fn is_shutdown_answer(code: StatusCode, body: &[u8]) -> bool {
    match code {
        StatusCode::TOO_MANY_REQUESTS => {
            body.trim_ascii_end() == b"The apiserver is shutting down, please try again later."
        }
        StatusCode::SERVICE_UNAVAILABLE => serde_json::from_slice::<serde_json::Value>(body)
            .is_ok_and(|status| status["kind"] == "Status" && status["message"] == "apiserver is shutting down"),
        _ => false,
    }
}

/// Whether a 404's body says that the resource is not served, and not that an object is missing. The first text is
/// that of Go's `NotFound`, for an unknown group. The second is a Status's message, for an unknown resource in a group.
pub(crate) fn is_unserved_answer(body: &[u8]) -> bool {
    const MESSAGE: &str = "the server could not find the requested resource";
    if let Ok(status) = serde_json::from_slice::<serde_json::Value>(body) {
        return status["kind"] == "Status" && status["message"] == MESSAGE;
    }
    // In protobuf and CBOR, a string of this size has its length in the byte before it.
    let is_whole_string = |at: usize| body[..at].last() == Some(&(MESSAGE.len() as u8));
    body.trim_ascii_end() == b"404 page not found" || memchr::memmem::find_iter(body, MESSAGE).any(is_whole_string)
}

/// Whether this is the watch cache's 429 for a resource that it has not filled yet (`Cacher.GetList` and `Watch`). The
/// message is the same bytes in each encoding.
pub(crate) fn is_cold_cache_answer(code: StatusCode, body: &[u8]) -> bool {
    code == StatusCode::TOO_MANY_REQUESTS && memchr::memmem::find(body, b"storage is (re)initializing").is_some()
}

/// A failure in JSON. The message says that it comes from us, since clients take it for the apiserver's.
pub(crate) fn failure(code: StatusCode, message: &str, retry_after_seconds: Option<u32>) -> Vec<u8> {
    let reason = match code.as_u16() {
        400 | 414 | 417 | 421 | 431 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        405 => "MethodNotAllowed",
        429 => "TooManyRequests",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "InternalError",
    };
    let mut status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": format!("apilb: {message}"),
        "reason": reason,
        "code": code.as_u16(),
    });
    if let Some(seconds) = retry_after_seconds {
        status["details"] = json!({ "retryAfterSeconds": seconds });
    }
    status.to_string().into_bytes()
}
