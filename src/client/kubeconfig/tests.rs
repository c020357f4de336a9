use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SAMPLE: &str = "\
current-context: a
clusters:
- name: a
  cluster: {server: 'https://127.0.0.1:6443/k8s/', insecure-skip-tls-verify: yes, tls-server-name: kubernetes}
users:
- name: a
  user: {tokenFile: token, client-key: '', exec: {command: ./plugin, args: null}}
contexts:
- name: a
  context: {cluster: a, user: a, namespace: dev}
preferences: {}
";

fn load(files: &[&[u8]], flags: &ClusterFlags) -> Result<ResolvedContext, KubeconfigError> {
    let directory = tempfile::tempdir().unwrap();
    let mut paths = vec![directory.path().join("missing")];
    for (index, bytes) in files.iter().enumerate() {
        paths.push(directory.path().join(index.to_string()));
        std::fs::write(&paths[index + 1], bytes).unwrap();
    }
    ResolvedContext::choose(&MergedKubeconfig::read(&paths, false)?, flags)
}

fn refusal(text: &str) -> String {
    load(&[text.as_bytes()], &ClusterFlags::default()).err().unwrap().to_string()
}

#[test]
fn the_first_file_to_set_a_name_wins() {
    let first = b"contexts: [{name: a, context: {cluster: a, user: a, namespace: first}}]\nusers: null";
    let target = load(&[b"", first, SAMPLE.as_bytes(), b"current-context: other"], &ClusterFlags::default()).unwrap();
    assert_eq!((&*target.context, &*target.namespace), ("a", "first"));
    assert_eq!(target.server.to_string(), "https://127.0.0.1:6443/k8s");
    assert_eq!(target.tls_name.to_str(), "kubernetes");
}

#[test]
fn paths_are_relative_to_their_file() {
    let user =
        KubeconfigFile::parse(SAMPLE.as_bytes(), Path::new("/home")).unwrap().users.unwrap().remove(0).entry.unwrap();
    assert_eq!(user.token_file.unwrap(), Path::new("/home/token"));
    assert_eq!(user.exec.unwrap().command, Path::new("/home/plugin"));
    assert_eq!(user.client_key, None);
}

#[test]
fn another_server_drops_the_tls_name_as_in_kubectl() {
    let flags = ClusterFlags { server: vec!["[::1]:7443".into()], ..ClusterFlags::default() };
    let target = load(&[SAMPLE.as_bytes()], &flags).unwrap();
    assert_eq!(target.server.to_string(), "https://[::1]:7443");
    assert_eq!(target.tls_name.to_str(), "::1");
}

#[test]
fn files_load_however_they_were_saved() {
    let json = format!("{:#}", crate::yaml::documents::<serde_json::Value>(SAMPLE).next().unwrap().unwrap());
    let forms: [Vec<u8>; 11] = [
        format!("\u{feff}{SAMPLE}").into(),
        format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        SAMPLE.replace('\n', "\r\n").into(),
        format!("---\n{SAMPLE}---\n").into(),
        format!("x: &x {{namespace: dev}}\n{}", SAMPLE.replace("namespace: dev", "<<: *x")).into(),
        json.replace("  ", "\t").into(),
        json.replace('/', "\\/").replace("{}", r#"{"note":"\ud83d\ude00"}"#).into(),
        SAMPLE.replace("yes", "on, extensions: [{name: a, extension: {commit: 12e4567}}]").into(),
        SAMPLE.replace("namespace: dev", "namespace: old, namespace: dev").into(),
        SAMPLE.replace("yes", "null").replace("args: null", "args: [1, no], env: [{name: A, value: }]").into(),
        format!("x: &x {{a: b}}\ny: [{}]\n{SAMPLE}", "*x, ".repeat(1000)).into(),
    ];
    for form in forms {
        assert_eq!(load(&[&form], &ClusterFlags::default()).unwrap().namespace, "dev");
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_named() {
    let bytes: Vec<u8> = SAMPLE.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let refusal = load(&[&bytes], &ClusterFlags::default()).err().unwrap().to_string();
    assert!(refusal.contains("UTF-16 without a byte order mark"), "{refusal}");
}

#[test]
fn mistakes_are_named() {
    for (from, to, words) in [
        ("current-context: a", "current-context: b", "no context \"b\"; it has \"a\""),
        ("current-context: a", "", "pass --context"),
        (":6443", ":66443", "is not a URL"),
        ("https:", "ftp:", "is not a URL"),
        ("tls-server-name: kubernetes", "certificate-authority-data: '!'", "is not base64"),
        ("tls-server-name: kubernetes", "certificate-authority-data: YQ==", "and insecure-skip-tls-verify"),
        ("users:", "users:\n- name: a", "two users are named \"a\""),
        ("  context: {", "  context: [", "line 10"),
    ] {
        let refusal = refusal(&SAMPLE.replace(from, to));
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_pasted_character_is_named_with_its_line() {
    for (from, to, words) in [
        ("current-context: a", "apiVersion:\u{a0} v1", "line 1 has an invisible character, such as a no-break space"),
        ("current-context: a", "current-context: a\u{200b}", "line 1 has an invisible character"),
        ("  cluster: {", "\u{a0}\u{a0}cluster: {", "line 4 has an invisible character"),
        ("current-context: a", "```yaml", "line 1 is a Markdown fence"),
        ("cluster: a,", "cluster: “a”,", "line 10 has a curly quote"),
    ] {
        let refusal = refusal(&SAMPLE.replace(from, to));
        assert!(refusal.contains(words), "{refusal}");
    }
    let commented = format!("# it’s\u{a0}mine\n{}", SAMPLE.replace("current-context: a", "current-context: b # “b”"));
    assert!(!refusal(&commented).contains("line"));
    assert!(load(&[SAMPLE.replace("{}", "{note: a\u{a0}b}").as_bytes()], &ClusterFlags::default()).is_ok());
}

#[test]
fn a_misplaced_token_is_not_quoted() {
    let refusal = refusal("users: [{name: a, user: s3cret}]");
    assert!(
        refusal.contains("expected mapping start at line 1, column 25") && !refusal.contains("s3cret"),
        "{refusal}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_loads_or_is_refused_in_one_printable_line(at in 0..SAMPLE.len(), with in ".{0,3}") {
        let text = format!("{}{with}{}", &SAMPLE[..at], &SAMPLE[at + 1..]);
        if let Err(error) = load(&[text.as_bytes()], &ClusterFlags::default()) {
            prop_assert!(!error.to_string().contains(char::is_control));
        }
    }
}
