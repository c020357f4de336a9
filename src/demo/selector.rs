//! Which objects a list or a watch is about.

use super::api::Query;
use super::reply::Status;
use super::resource::Resource;
use super::store::Object;

pub struct Selector {
    pub resource: Resource,
    namespace: Option<String>,
    labels: Vec<Term>,
    fields: Vec<Term>,
}

/// `key`, `!key`, `key=value` or `key!=value`.
struct Term {
    key: String,
    value: Option<String>,
    negated: bool,
}

impl Selector {
    pub fn new(resource: Resource, namespace: Option<&str>, query: &Query) -> Result<Self, Status> {
        let terms = |name| {
            let terms = query.get(name).unwrap_or_default().split(',').filter(|term| !term.trim().is_empty());
            terms.map(Term::parse).collect::<Result<_, _>>()
        };
        let (labels, fields) = (terms("labelSelector")?, terms("fieldSelector")?);
        Ok(Self { resource, namespace: namespace.map(Into::into), labels, fields })
    }

    pub fn matches(&self, Object { key, value, .. }: &Object) -> bool {
        let field = |path: &str| path.split('.').fold(value, |value, step| &value[step]).as_str().unwrap_or_default();
        key.resource == self.resource
            && self.namespace.as_ref().is_none_or(|namespace| *namespace == key.namespace)
            && self.labels.iter().all(|term| term.holds(value["metadata"]["labels"][&term.key].as_str()))
            && self.fields.iter().all(|term| term.holds(Some(field(&term.key))))
    }
}

impl Term {
    fn parse(text: &str) -> Result<Self, Status> {
        let (key, value, negated) = match text.trim().split_once('=') {
            Some((key, value)) => (key.trim_end_matches('!'), Some(value.trim_start_matches('=')), key.ends_with('!')),
            None => (text.trim().trim_start_matches('!'), None, text.trim().starts_with('!')),
        };
        if key.contains(['(', ')', '<', '>']) {
            return Err(Status::bad_request("the demo's selectors know only key, !key, key=value and key!=value"));
        }
        Ok(Self { key: key.trim().into(), value: value.map(|value| value.trim().into()), negated })
    }

    fn holds(&self, actual: Option<&str>) -> bool {
        actual.is_some_and(|actual| self.value.as_ref().is_none_or(|value| value == actual)) != self.negated
    }
}
