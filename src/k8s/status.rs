//! Status objects: the form in which Kubernetes clients expect an error.

use http::StatusCode;
use serde_json::json;

/// What an apiserver with `--shutdown-send-retry-after` answers, before it looks at the request.
pub const SHUTTING_DOWN: &[u8] = b"The apiserver is shutting down, please try again later.";

/// A failure in JSON. The message says that it comes from us, since clients take it for the apiserver's.
pub fn failure(code: StatusCode, message: &str, retry_after_seconds: Option<u32>) -> Vec<u8> {
    let reason = match code.as_u16() {
        400 | 421 | 431 => "BadRequest",
        401 => "Unauthorized",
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
