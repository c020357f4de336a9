//! The two ways in which an apiserver tells a client who it is: a SelfSubjectReview, and the text of a refusal.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use serde_json::Value;

pub(crate) const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
pub(crate) const REVIEW: &str = r#"{"kind":"SelfSubjectReview","apiVersion":"authentication.k8s.io/v1"}"#;
/// It passes through neither admission nor Priority and Fairness, and does nothing.
pub(crate) const LIVEZ: &str = "/livez";
/// Asks to impersonate a user who does not exist, for the sake of the refusal.
pub(crate) const IMPERSONATION: (HeaderName, HeaderValue) =
    (HeaderName::from_static("impersonate-user"), HeaderValue::from_static("apilb-check"));

/// A user, as RBAC and the audit log name it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UserInfo {
    pub name: Arc<str>,
    /// `None` where the apiserver has told only the name.
    pub groups: Option<Vec<Arc<str>>>,
}

impl UserInfo {
    pub(crate) fn of_review(review: &Value) -> Option<Self> {
        let info = &review["status"]["userInfo"];
        let groups = info["groups"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Some(Self { name: info["username"].as_str()?.into(), groups: Some(groups.map(Into::into).collect()) })
    }

    /// From the Status of an authorizer's 403, which `responsewriters.Forbidden` quotes as Go does and then escapes for
    /// HTML. An admission policy's 403 names no user.
    pub(crate) fn of_refusal(status: &Value) -> Option<Self> {
        let quoted = status["message"].as_str()?.split_once("forbidden: User ")?.1;
        let name: String = serde_json::Deserializer::from_str(quoted).into_iter().next()?.ok()?;
        let name = name.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&");
        Some(Self { name: name.into(), groups: None })
    }

    pub(crate) fn is_in(&self, group: &str) -> bool {
        self.groups.iter().flatten().any(|own| **own == *group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_name_is_read_back_exactly_or_not_at_all() {
        let name = |quoted: &str| {
            let message = format!(r#"users "apilb-check" is forbidden: User {quoted} cannot impersonate "users""#);
            UserInfo::of_refusal(&serde_json::json!({ "message": message })).map(|user| user.name.to_string())
        };
        assert_eq!(name(r#""R&amp;D\\zoë \"&lt;&amp;lt;\"""#).unwrap(), r#"R&D\zoë "<&lt;""#);
        assert_eq!(name(r#""not \xff text""#), None);
    }
}
