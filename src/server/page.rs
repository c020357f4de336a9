//! The status page.

use http::Response;

use super::status::Status;

pub fn respond(status: &Status) -> Response<String> {
    Response::new(format!("apilb {}\n", status.version))
}
