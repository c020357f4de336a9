//! Label and field selectors, for lists and watches.

use super::reply::ApiError;
use super::request::QueryParams;
use super::resource::ResourceKind;
use super::store::Object;

pub(crate) struct Selector {
    pub resource: ResourceKind,
    namespace: Option<String>,
    labels: Vec<Requirement>,
    fields: Vec<Requirement>,
}

/// `key`, `!key`, `key=value` or `key!=value`.
struct Requirement {
    key: String,
    value: Option<String>,
    negated: bool,
}

impl Selector {
    pub(crate) fn new(resource: ResourceKind, namespace: Option<&str>, query: &QueryParams) -> Result<Self, ApiError> {
        let terms = |name| {
            let terms = query.get(name).unwrap_or_default().split(',').filter(|term| !term.trim().is_empty());
            terms.map(Requirement::parse).collect::<Result<_, _>>()
        };
        let (labels, fields) = (terms("labelSelector")?, terms("fieldSelector")?);
        Ok(Self { resource, namespace: namespace.map(Into::into), labels, fields })
    }

    pub(crate) fn matches(&self, Object { key, value, .. }: &Object) -> bool {
        let field = |path: &str| path.split('.').fold(value, |value, step| &value[step]).as_str().unwrap_or_default();
        key.resource == self.resource
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == key.namespace)
            && self.labels.iter().all(|term| term.matches(value["metadata"]["labels"][&term.key].as_str()))
            && self.fields.iter().all(|term| term.matches(Some(field(&term.key))))
    }
}

impl Requirement {
    fn parse(text: &str) -> Result<Self, ApiError> {
        let (key, value, negated) = match text.trim().split_once('=') {
            Some((key, value)) => (key.trim_end_matches('!'), Some(value.trim_start_matches('=')), key.ends_with('!')),
            None => (text.trim().trim_start_matches('!'), None, text.trim().starts_with('!')),
        };
        if key.contains(['(', ')', '<', '>']) {
            return Err(ApiError::bad_request("the demo's selectors know only key, !key, key=value and key!=value"));
        }
        Ok(Self { key: key.trim().into(), value: value.map(|value| value.trim().into()), negated })
    }

    fn matches(&self, actual: Option<&str>) -> bool {
        actual.is_some_and(|actual| self.value.as_ref().is_none_or(|value| value == actual)) != self.negated
    }
}
