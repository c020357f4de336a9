//! A request to a stand-in: its body, its query, and the form of answer that it asks for.

use bytes::Bytes;
use http::header::ACCEPT;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;

use super::reply::ApiError;

pub(crate) type ApiRequest = http::Request<Incoming>;

/// A real apiserver's limit on a request's body.
const MAX_BODY_BYTES: usize = 3 << 20;

pub(crate) async fn body(request: ApiRequest) -> Result<Bytes, ApiError> {
    match Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            Err(ApiError::too_large(format!("limit is {MAX_BODY_BYTES} bytes")))
        }
        Err(error) => Err(ApiError::bad_request(format!("cannot read the body: {error}"))),
    }
}

/// The decoded parameters of a request's query string.
pub(crate) struct QueryParams(Vec<(String, String)>);

impl QueryParams {
    pub(crate) fn of(request: &ApiRequest) -> Self {
        Self(form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub(crate) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub(crate) fn flag(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub(crate) fn number<T: std::str::FromStr>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let number = self.get(name).filter(|value| !value.is_empty()).map(str::parse).transpose();
        number.map_err(|_| ApiError::bad_request(format!("{name} is not a number in range")))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum ResponseFormat {
    Objects,
    Table,
}

impl ResponseFormat {
    pub(crate) fn of(request: &ApiRequest) -> Self {
        let accept = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
        if accept.is_some_and(|accept| accept.contains("as=Table")) { Self::Table } else { Self::Objects }
    }
}
