//! A bearer token that is a JWT: how it was issued, and what it says of itself. Nothing here is verified.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD, URL_SAFE_NO_PAD};
use serde::Deserialize;
use serde_json::Value;

use super::review::UserInfo;

/// A longer name would only fill tables and logs.
const MAX_NAME_BYTES: usize = 512;

/// The three parts, decoded. go-jose verifies these and not their spelling, so a token's holder has many spellings.
#[derive(Clone)]
pub(crate) struct Jwt {
    header: Vec<u8>,
    payload: Vec<u8>,
    pub signature: Vec<u8>,
}

/// JWS's JSON form (RFC 7515, section 7.2), which apiservers take up to 1.29.
#[derive(Deserialize)]
struct JsonForm {
    payload: Option<String>,
    protected: Option<String>,
    signature: Option<String>,
    signatures: Option<Vec<JsonSignature>>,
}

#[derive(Deserialize)]
struct JsonSignature {
    protected: Option<String>,
    signature: Option<String>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Claims {
    /// A service account's user name, or `ISSUER#SUBJECT` for another JWT.
    pub user: Option<Arc<str>>,
    /// For a service account: the issuer and its key's id, which tell one cluster's tokens from another's.
    pub account_issuer: Option<String>,
    /// A line each, so that a token of many short groups takes no more memory than it has bytes.
    groups: String,
}

impl Jwt {
    /// Reads each spelling that go-jose's `ParseSigned` does. `None` for any other token.
    pub(crate) fn parse(token: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(token);
        if text.trim_start().starts_with('{') {
            // Go takes a lone surrogate, which serde refuses. None of the fields that matter can hold one.
            let text = text.replace(char::is_whitespace, "").replace("\\ud", "\\u0").replace("\\uD", "\\u0");
            let JsonForm { payload, protected, signature, signatures } = serde_json::from_str(&text).ok()?;
            let signed = signatures.into_iter().flatten().next().unwrap_or(JsonSignature { protected, signature });
            return Self::of_segments([&signed.protected?, &payload?, &signed.signature?]);
        }
        Self::of_segments(text.splitn(4, '.').collect::<Vec<_>>().try_into().ok()?)
    }

    fn of_segments(segments: [&str; 3]) -> Option<Self> {
        let [header, payload, signature] = segments.map(|segment| decode_segment(segment.as_bytes()));
        let header = header.filter(|header| header.trim_ascii_start().starts_with(b"{"))?;
        Some(Self { header, payload: payload?, signature: signature? })
    }

    /// The one spelling that issuers write.
    pub(crate) fn compact(&self) -> Vec<u8> {
        [&self.header, &self.payload, &self.signature].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".").into_bytes()
    }

    pub(crate) fn claims(&self) -> Claims {
        let json = |part| serde_json::from_slice::<Value>(part).unwrap_or_default();
        let claims = json(&self.payload);
        let (issuer, subject) = (claims["iss"].as_str().unwrap_or(""), claims["sub"].as_str());
        // Another issuer's users may be free to choose their subject, so that alone makes no service account.
        let is_from_kubernetes = claims["kubernetes.io"].is_object() || issuer == "kubernetes/serviceaccount";
        let account = subject.and_then(|subject| subject.strip_prefix("system:serviceaccount:")?.split_once(':'));
        let (user, account_issuer, groups) = match (account, &claims["groups"]) {
            (Some((namespace, _)), _) if is_from_kubernetes => (
                subject.map(str::to_owned),
                Some(format!("{issuer} {}", json(&self.header)["kid"])),
                format!("system:serviceaccounts\nsystem:serviceaccounts:{namespace}"),
            ),
            (_, groups) => {
                let groups = groups.as_array().map_or(std::slice::from_ref(groups), Vec::as_slice);
                let groups: Vec<_> = groups.iter().filter_map(Value::as_str).collect();
                (subject.map(|subject| format!("{issuer}#{subject}")), None, groups.join("\n"))
            }
        };
        Claims { user: user.filter(|user| user.len() <= MAX_NAME_BYTES).map(Into::into), account_issuer, groups }
    }
}

impl Claims {
    /// Those that Kubernetes gives a service account, or else the claim `groups`, without the apiserver's prefix.
    pub(crate) fn groups(&self) -> impl Iterator<Item = &str> {
        self.groups.lines()
    }

    /// The service account that it claims to be, and who it claims has issued it.
    pub(crate) fn service_account(&self) -> Option<(&str, UserInfo)> {
        let user = UserInfo { name: self.user.clone()?, groups: Some(self.groups().map(Into::into).collect()) };
        Some((self.account_issuer.as_deref()?, user))
    }
}

/// base64url, as leniently as any of the apiserver's decoders reads it.
pub(super) fn decode_segment(segment: &[u8]) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose =
        GeneralPurpose::new(&base64::alphabet::URL_SAFE, NO_PAD.with_decode_allow_trailing_bits(true));
    let digits = segment.iter().copied().filter(|byte| byte.is_ascii_graphic() && *byte != b'=');
    LENIENT.decode(digits.collect::<Vec<_>>()).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn claims(claims: Value) -> Claims {
        let token = format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims.to_string()));
        Jwt::parse(token.as_bytes()).unwrap().claims()
    }

    #[test]
    fn only_kubernetes_own_tokens_name_a_service_account() {
        let (name, user) = ("system:serviceaccount:a:b", |json| claims(json).user.unwrap().to_string());
        assert_eq!(user(json!({"iss": "https://k8s", "sub": name, "kubernetes.io": {}})), name);
        assert_eq!(user(json!({"iss": "kubernetes/serviceaccount", "sub": name})), name);
        assert_eq!(user(json!({"iss": "https://idp", "sub": name})), format!("https://idp#{name}"));
    }

    #[test]
    fn groups_are_a_service_accounts_implied_ones_or_the_claim_with_or_without_a_subject() {
        let groups = |json| claims(json).groups().collect::<Vec<_>>().join(" ");
        let account = json!({"sub": "system:serviceaccount:a:b", "kubernetes.io": {}, "groups": ["x"]});
        assert_eq!(groups(account), "system:serviceaccounts system:serviceaccounts:a");
        assert_eq!(groups(json!({"sub": "system:serviceaccount:a:b", "groups": ["x", 1, "y"]})), "x y");
        assert_eq!([json!({"groups": "x"}), json!({"sub": "a"})].map(groups), ["x", ""]);
        assert_eq!(groups(json!({"sub": "x".repeat(600), "groups": ["x"]})), "x");
    }

    #[test]
    fn other_spellings_of_a_token_are_the_same_token() {
        for spelling in [
            "eyJ9.e31.YR",
            "eyJ9.e3\n0=.YQ==",
            "e\tyJ9.e30.YQ\u{a0}",
            r#"{"x":".e30.","protected":"eyJ9","payload":"e30","signature":"YQ"}"#,
            "\u{a0}{\"pay\tload\":\"e30\",\"\\ud800\":1,\"signatures\":[{\"protected\":\"\\u0065yJ9\",\"signature\":\"YQ\"}]}",
        ] {
            assert_eq!(Jwt::parse(spelling.as_bytes()).unwrap().compact(), b"eyJ9.e30.YQ", "{spelling}");
        }
    }

    #[test]
    fn anything_else_is_no_jwt() {
        for token in ["", ".", "abcdef.0123456789abcdef", "e30.!.c", "ya29.e30.YQ", "e30.e30.YQ.YQ", "{}"] {
            assert!(Jwt::parse(token.as_bytes()).is_none(), "{token}");
        }
    }
}
