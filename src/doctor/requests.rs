//! Requests that are as large as real ones get.

use bytes::Bytes;
use http::{Method, StatusCode};

use super::Finding;
use super::check::Result;
use super::identity::{REVIEW, REVIEWS};
use crate::client::{Cause, Client, Fault};

/// A large CustomResourceDefinition. The apiserver takes 3 MiB, and nginx by default 1 MiB.
const BODY: usize = 2_000_000;
/// A token with some hundred groups. The apiserver takes 1 MiB, and nginx by default 8 KiB.
const HEADER: usize = 12_000;

/// For servers before 1.28.
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const ACCESS_REVIEW: &str = r#"{"spec":{"nonResourceAttributes":{"verb":"get","path":"/version"}}}"#;

/// A review padded with spaces: any user may send one, and it is not stored even if `dryRun` is lost on the way.
pub async fn large_body(client: &Client) -> Result {
    let (path, review) = match client.post(REVIEWS, REVIEW).await?.status {
        StatusCode::NOT_FOUND => (ACCESS_REVIEWS, ACCESS_REVIEW),
        StatusCode::FORBIDDEN => return Ok(Finding::Skip("this user may not create a SelfSubjectReview".into())),
        _ => (REVIEWS, REVIEW),
    };
    // The padding comes first, so that a body that is cut short does not parse.
    let body = " ".repeat(BODY - review.len()) + review;
    let refusal = match client.post(&format!("{path}?dryRun=All"), body).await {
        Ok(answer) if answer.status.is_success() => return Ok(Finding::Ok("a 2 MB body arrived, as a dry run".into())),
        Ok(answer) => client.refused(&answer).await,
        Err(fault) => fault,
    };
    Err(blame_size(client, refusal, Cause::BodyTooLarge, "a 2 MB body"))
}

pub async fn large_header(client: &Client) -> Result {
    // HTTP/2 cannot compress this character, and nginx counts the compressed size.
    let padding = "X".repeat(HEADER);
    let refusal = match client.call(Method::GET, "/version", &[("x-apilb-padding", &padding)], Bytes::new()).await {
        Ok(answer) if answer.status.is_success() || answer.status == 403 && answer.status_message().is_some() => {
            return Ok(Finding::Ok("a 12 kB header passed".into()));
        }
        Ok(answer) => client.refused(&answer).await,
        Err(fault) => fault,
    };
    Ok(Finding::Warn(blame_size(client, refusal, Cause::HeaderTooLarge, "a 12 kB header")))
}

/// A small request has just passed, so a refusal that names no other reason is probably about the size.
fn blame_size(client: &Client, refusal: Fault, size: Cause, what: &str) -> Fault {
    let cause = if matches!(refusal.cause, Cause::Stalled | Cause::Throttled) { refusal.cause } else { size };
    client.fault(cause, format!("{what} did not pass, though a small one did: {}", refusal.message))
}
