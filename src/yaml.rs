//! YAML as kubectl reads it: JSON is YAML too, `yes` is true, merge keys apply, and the last of a repeated key wins.

use serde::de::DeserializeOwned;
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use serde_saphyr::{UserMessageFormatter, budget, options};

/// Each document that is not empty. An error has its line and column, and quotes no value, which may be a token or a key.
pub(crate) fn documents<T: DeserializeOwned>(text: &str) -> impl Iterator<Item = Result<T, String>> {
    let options = options! {
        // A thousand contexts may share one anchor. The other budgets bound what aliases expand to.
        budget: budget! { enforce_alias_anchor_ratio: false },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        bom_inside_document_as_content: true,
        // A commit such as 12e4567 is text to Go, and too large a number here.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        null_as_string: true,
        with_snippet: false,
    };
    serde_saphyr::iter_from_str_with_options(text, options)
        .map(|document| document.map_err(|error| without_values(error.render_with_formatter(&UserMessageFormatter))))
}

fn without_values(error: String) -> String {
    match (error.find("string \""), error.rfind('"')) {
        (Some(start), Some(end)) => format!("{}text{}", &error[..start], &error[end + 1..]),
        _ => error,
    }
}
