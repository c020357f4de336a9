//! YAML as kubectl reads it: JSON is YAML too, `yes` is true, merge keys apply, and the last of a repeated key wins.

use serde::de::DeserializeOwned;
use serde_saphyr::granit_parser::{ErrorKind, Parser};
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};
use serde_saphyr::{UserMessageFormatter, budget, options};

/// Each costs one more reading of the text. The next is a syntax error, with its line.
const MAX_UNSPACED_COMMENTS: usize = 32;

/// Each document that is not empty, up to the first error. That has its line and column, and quotes no value, which may
/// be a token or a key.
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
    let text = with_spaced_comments(text);
    let mut documents = Vec::new();
    for document in serde_saphyr::iter_from_str_with_options(&text, options) {
        documents.push(document.map_err(|error| without_values(error.render_with_formatter(&UserMessageFormatter))));
        if documents.last().is_some_and(Result::is_err) {
            break;
        }
    }
    documents.into_iter()
}

/// Go's parser needs no space before a comment that follows a quote or a bracket, as in `"abc"#comment`. Ours does.
fn with_spaced_comments(text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..MAX_UNSPACED_COMMENTS {
        let error = Parser::new_from_str(&text).find_map(Result::err);
        let unspaced = error.filter(|error| matches!(error.kind(), ErrorKind::CommentNotSeparated));
        let Some((offset, _)) = unspaced.and_then(|error| text.char_indices().nth(error.marker().index())) else {
            break;
        };
        text.insert(offset, ' ');
    }
    text
}

fn without_values(error: String) -> String {
    match (error.find("string \""), error.rfind('"')) {
        (Some(start), Some(end)) => format!("{}text{}", &error[..start], &error[end + 1..]),
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn a_comment_needs_no_space_after_a_quote_or_a_bracket() {
        let text = "a: \"é'#1\"#one\r\nb: '#2'#two\nc: [x#3]#three\nd: {}#four\n";
        let expected = json!({"a": "é'#1", "b": "#2", "c": ["x#3"], "d": {}});
        assert_eq!(super::documents::<Value>(text).collect::<Vec<_>>(), [Ok(expected)]);
    }
}
