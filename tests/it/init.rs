//! `apilb init kubeadm` and the default paths, against mocks. Each command gets an /etc and a /run of its own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

const CONFIG: &str = "etc/apilb/apilb.toml";

/// A host with no systemd, whose cluster knows the role binding while `binding` holds one.
struct Host {
    files: Files,
    backends: Cluster,
    binding: Arc<Mutex<Option<Value>>>,
}

fn in_namespace() -> Command {
    let script = "mount --bind etc /etc && mount --bind run /run && exec \"$@\"";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]).arg(binary());
    command
}

impl Host {
    /// Before the cluster exists.
    fn new() -> Host {
        require_namespace("--mount", &["mount", "--bind", "/etc", "/etc"]);
        let host = Host { files: Files::default(), backends: Cluster::new(2), binding: Arc::default() };
        host.files.write("etc/hosts", "127.0.0.1 localhost\n");
        host.files.write("run/empty", "");
        let pod = |backend: &Backend| {
            let key = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint";
            json!({"metadata": {"annotations": {key: backend.address}}})
        };
        let pods = json!({"items": host.backends.iter().map(pod).collect::<Vec<_>>()});
        for backend in host.backends.iter() {
            let (pods, binding) = (pods.clone(), host.binding.clone());
            let script = move |seen: &Seen| {
                let mut binding = binding.lock().unwrap();
                match seen.method.as_str() {
                    _ if seen.path().ends_with("/pods") => return Some(Reply::json(200, &pods)),
                    _ if seen.path() == "/version" => return Some(Reply::json(200, &json!({"gitVersion": "v1.34.0"}))),
                    _ if !seen.path().contains("/rolebindings") => return None,
                    "POST" if seen.target.ends_with("?dryRun=All") => return Some(Reply::json(201, &json!({}))),
                    "POST" => *binding = Some(binding_for("system:apilb")),
                    "DELETE" => return binding.take().map(|old| Reply::json(200, &old)),
                    _ => {}
                }
                Some(binding.as_ref().map_or(Reply::status(404, "NotFound", "none"), |found| Reply::json(200, found)))
            };
            backend.behave(|mock| mock.script(script));
        }
        host
    }

    fn with_cluster() -> Host {
        let host = Host::new();
        host.files.write("etc/kubernetes/pki/ca.crt", pki().ca.pem());
        host.files.write_pair("etc/kubernetes/pki/apiserver", &pki().server);
        host.files.write_pair("etc/kubernetes/pki/front-proxy-client", &pki().front_proxy);
        host.point_at("admin.conf", &host.backends[0].address.to_string());
        host
    }

    fn point_at(&self, file: &str, server: &str) {
        let kubeconfig = json!({
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": format!("https://{server}"), "certificate-authority": "pki/ca.crt"}}],
            "users": [{"name": "a", "user": {"token": "token-admin"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        });
        self.files.write(&format!("etc/kubernetes/{file}"), kubeconfig.to_string());
    }

    async fn init(&self, flags: &str) -> Outcome {
        apilb(&self.files, &format!("init kubeadm {flags}")).await
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.files.path(name)).unwrap()
    }

    /// Every file and folder in /etc, and the role binding.
    fn state(&self) -> (BTreeMap<PathBuf, Option<Vec<u8>>>, Option<Value>) {
        let paths = glob::glob(&format!("{}/**/*", self.files.path("etc").display())).unwrap().flatten();
        (paths.map(|path| (path.clone(), std::fs::read(path).ok())).collect(), self.binding.lock().unwrap().clone())
    }

    async fn assert_refuses(&self, flags: &str, code: i32, reason: &str) {
        let before = self.state();
        let outcome = self.init(flags).await;
        assert!(outcome.code == Some(code) && outcome.stdout.is_empty() && outcome.says(reason), "{outcome:#?}");
        assert!(outcome.says("fix: ") && before == self.state(), "{outcome:#?}");
    }
}

async fn apilb(files: &Files, arguments: &str) -> Outcome {
    let mut command = tokio::process::Command::from(in_namespace());
    command.args(arguments.split_whitespace()).current_dir(files.path("")).kill_on_drop(true);
    let output = soon(arguments, command.output()).await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

fn binding_for(user: &str) -> Value {
    json!({"roleRef": {"name": "extension-apiserver-authentication-reader"}, "subjects": [{"kind": "User", "name": user}]})
}

/// The mode, the address and the backends.
fn choices(config: &str) -> Value {
    let file: Value = toml::from_str(config).unwrap();
    json!([file["listeners"]["api"]["mode"], file["listeners"]["api"]["address"], file["pools"]["api"]["backends"]])
}

#[tokio::test]
async fn the_printed_file_finds_the_apiservers_terminates_and_is_found_with_no_flag() {
    let host = Host::with_cluster();
    let before = host.state();
    let printed = host.init("").await.success();
    let mut addresses: Vec<_> = host.backends.iter().map(|backend| backend.address).collect();
    addresses.sort();
    assert_eq!(choices(&printed.stdout), json!(["terminate", "0.0.0.0:7443", addresses]));
    assert!(printed.says("clients go round apilb") && printed.says("shutdown-delay-duration"), "{printed:#?}");
    assert!(before == host.state());

    assert!(apilb(&host.files, "run").await.says("apilb init kubeadm --write"));
    host.files.write(CONFIG, printed.stdout.replace("0.0.0.0:7443", "127.0.0.1:0").replace(":7444", ":0"));
    let mut command = in_namespace();
    command.args(["run", "--log-format", "json"]);
    let proxy = Proxy::spawn(host.files, command).await;
    let client = proxy.dial().cert(&Spec::user("alice").issue()).h2().await;
    until("alice to be served", async || client.get("/api").await.status == 200).await;
    for command in ["check --live", "status", "top", "reload", &format!("drain {}", addresses[0])] {
        apilb(&proxy.files, command).await.success();
    }
    std::fs::remove_file(proxy.files.path(CONFIG)).unwrap();
    apilb(&proxy.files, "status").await.success();
}

#[tokio::test]
async fn with_no_keys_it_passes_tls_through() {
    let host = Host::new();
    let printed = host.init("").await.success();
    assert_eq!(choices(&printed.stdout), json!(["passthrough", "0.0.0.0:7443", ["127.0.0.1:6443"]]));
    assert!(printed.says("--control-plane-endpoint ADDRESS:7443"), "{printed:#?}");

    host.files.write("etc/kubernetes/kubelet.conf", "");
    host.assert_refuses("", 2, "this is a worker").await;
    let printed = host.init("--backend cp1,cp2:443").await.success();
    assert_eq!(choices(&printed.stdout), json!(["passthrough", "127.0.0.1:7443", ["cp1:6443", "cp2:443"]]));
}

#[tokio::test]
async fn it_listens_on_the_endpoints_port_and_says_if_the_certificate_lacks_the_endpoint() {
    let host = Host::with_cluster();
    for (endpoint, address, lacking) in [
        ("api.test", "0.0.0.0:443", false),
        ("[::1]:8443", "[::]:8443", false),
        ("127.0.0.2:6443", "0.0.0.0:7443", true),
    ] {
        host.point_at("admin.conf", endpoint);
        let printed = host.init("--backend 127.0.0.1:1").await.success();
        assert_eq!(
            (&choices(&printed.stdout)[1], printed.says("certSANs")),
            (&json!(address), lacking),
            "{printed:#?}"
        );
    }
}

#[tokio::test]
async fn a_second_run_keeps_the_choices_and_changes_nothing_and_an_edit_needs_force() {
    let host = Host::with_cluster();
    let [first, second] = [0, 1].map(|index| host.backends[index].address);
    let named = format!("localhost:{}", first.port());
    assert!(host.init(&format!("--write --listen 127.0.0.1:1 --backend {named}")).await.success().says("role binding"));
    let added = host.init("--write").await.success();
    assert!(added.stdout.starts_with("wrote /etc/apilb/apilb.toml\nset up"), "{added:#?}");
    assert_eq!(choices(&host.read(CONFIG)), json!(["terminate", "127.0.0.1:1", [named, second]]));
    let settled = host.state();
    assert!(host.init("--write").await.success().stdout.starts_with("nothing to change") && settled == host.state());
    host.assert_refuses("--write --kubernetes-dir /etc/typo", 1, "terminates TLS, but").await;

    let made = host.read(CONFIG);
    for backup in [".bak", ".bak.bak"] {
        let edited = format!("{made}# {backup}\n");
        host.files.write(CONFIG, &edited);
        host.assert_refuses("--write", 1, "--force").await;
        host.init("--write --force").await.success();
        assert_eq!((host.read(CONFIG), host.read(&format!("{CONFIG}{backup}"))), (made.clone(), edited));
    }
}

#[tokio::test]
async fn an_imported_file_keeps_its_address_and_backends_whatever_its_names() {
    let host = Host::new();
    let listener = "[listeners.front]\naddress = '127.0.0.1:8443'\nmode = 'passthrough'\n";
    let imported = format!("[pools.masters]\nbackends = ['127.0.0.2:1', '127.0.0.3:1']\n{listener}");
    host.files.write(CONFIG, format!("{imported}{}", listener.replace("front", "second")));
    host.assert_refuses("--write --force", 1, "several listeners").await;
    host.files.write(CONFIG, imported);
    host.init("--write --force").await.success();
    assert_eq!(choices(&host.read(CONFIG)), json!(["passthrough", "127.0.0.1:8443", ["127.0.0.2:1", "127.0.0.3:1"]]));
}

#[tokio::test]
async fn one_backend_must_pass_and_a_failed_step_leaves_nothing() {
    let host = Host::with_cluster();
    host.backends.iter().for_each(|backend| backend.behave(|mock| mock.front_proxy = FrontProxy::Unknown));
    host.assert_refuses("--write", 1, "--requestheader-client-ca-file").await;
    assert_eq!(host.backends.seen("/rolebindings/apilb").last().unwrap().method, "DELETE");

    host.backends[0].behave(|mock| mock.front_proxy = FrontProxy::Trusted);
    *host.binding.lock().unwrap() = Some(binding_for("another"));
    host.assert_refuses("--write", 1, "does not give system:apilb").await;

    *host.binding.lock().unwrap() = None;
    assert!(host.init("--write").await.success().says(&format!("note: backend {}", host.backends[1].address)));
}

#[tokio::test]
async fn an_interrupt_takes_back_what_was_done() {
    let host = Host::with_cluster();
    host.backends[1].freeze();
    let before = host.state();
    let mut command = tokio::process::Command::from(in_namespace());
    command
        .args(["init", "kubeadm", "--write", "--backend"])
        .args(host.backends.iter().map(|each| each.address.to_string()));
    let mut child = command
        .current_dir(host.files.path(""))
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until("the role binding", async || host.binding.lock().unwrap().is_some()).await;
    let pid = rustix::process::Pid::from_raw(child.id().unwrap().cast_signed()).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
    host.backends[1].thaw();
    assert_eq!(soon("its end", child.wait()).await.unwrap().code(), Some(1));
    assert!(before == host.state());
}

#[tokio::test]
async fn broken_files_and_flags_are_named() {
    let host = Host::with_cluster();
    host.assert_refuses("--listen 1.2.3.4:x", 2, "port").await;
    host.assert_refuses("--listen 127.0.0.1:1 --backend 127.0.0.1:1", 2, "listener").await;
    for name in
        ["pki/front-proxy-client.key", "pki/ca.crt", "admin.conf", "pki/apiserver.key", "manifests/kube-apiserver.yaml"]
    {
        let path = host.files.path(&format!("etc/kubernetes/{name}"));
        let whole = std::fs::read(&path).unwrap_or_default();
        host.files.write(&format!("etc/kubernetes/{name}"), "[");
        let reason = if name == "pki/ca.crt" { "certificate-authority" } else { name };
        host.assert_refuses("--write --backend 127.0.0.1:1", 2, reason).await;
        std::fs::write(path, whole).unwrap();
    }
}

#[tokio::test]
async fn doctor_says_which_of_the_clusters_own_clients_go_round() {
    let host = Host::with_cluster();
    let doctor = async || apilb(&host.files, "doctor --kubeconfig /etc/kubernetes/admin.conf --timeout 2s").await;
    let has = |outcome: &Outcome, line: &str| {
        let mut lines = outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        assert!(lines.any(|found| found.starts_with(line)), "{line}: {outcome:#?}");
    };
    has(&doctor().await, "unknown scheduler no /etc/kubernetes/scheduler.conf");

    host.point_at("controller-manager.conf", &host.backends[1].address.to_string());
    host.point_at("scheduler.conf", "localhost:1");
    let outcome = doctor().await;
    for line in ["direct controller manager", "balanced scheduler", "unknown kubernetes Service", "A direct client"] {
        has(&outcome, line);
    }
}

#[tokio::test]
async fn a_dry_run_changes_nothing_and_names_what_the_real_run_then_changes() {
    let host = Host::with_cluster();
    let run = async |flags: &str| -> Value {
        serde_json::from_str(&host.init(&format!("--write --json {flags}")).await.success().stdout).unwrap()
    };
    let before = host.state();
    let planned = run("--dry-run").await;
    assert!(before == host.state() && planned["changed"] == true, "{planned}");
    let changes = ["would make the role binding kube-system/apilb", "would write /etc/apilb/apilb.toml"];
    assert_eq!(planned["changes"], json!(changes));
    assert_eq!(
        run("").await["changes"],
        json!(["made the role binding kube-system/apilb", "wrote /etc/apilb/apilb.toml"])
    );
    assert_eq!((&run("--dry-run").await["changed"], &run("").await["changed"]), (&json!(false), &json!(false)));

    host.files.write(CONFIG, host.read(CONFIG) + "# mine\n");
    host.assert_refuses("--write --dry-run", 1, "--force").await;
    let edited = host.state();
    assert!(host.init("--write --dry-run --force").await.success().says("would write /etc/apilb/apilb.toml.bak"));
    assert!(edited == host.state());
}

#[tokio::test]
async fn each_spelling_of_kubeadms_folder_gives_the_same_file() {
    let host = Host::with_cluster();
    std::os::unix::fs::symlink("kubernetes/pki", host.files.path("etc/keys")).unwrap();
    host.init("--write").await.success();
    let up = "../".repeat(host.files.path("").components().count());
    for dir in ["/etc//kubernetes/", "/etc/./apilb/../kubernetes", "/etc/keys/..", &format!("{up}etc/kubernetes")] {
        let again = host.init(&format!("--write --kubernetes-dir {dir}")).await.success();
        assert!(again.stdout.starts_with("nothing to change"), "{dir}: {again:#?}");
    }
}
