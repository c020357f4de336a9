"""The metrics, alert rules and dashboard, with a real Prometheus; and docs/monitoring.md against what is served."""

import http.client
import json
import re
import unittest
import urllib.parse
from pathlib import Path

from harness import WORK, Api, Kubectl, Mode, Process, Proxy, Watch, cluster, free_port, run, wait_for

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
METRIC = re.compile(r"\bapilb_\w+")


def get(address, target):
    connection = http.client.HTTPConnection(address, timeout=30)
    try:
        connection.request("GET", target)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


class Monitoring(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cluster()
        cls.proxy = cls.enterClassContext(Proxy(Mode.TERMINATE, crl=True))
        watch = Watch(cls.proxy.address, "/api/v1/namespaces/default/configmaps?watch=1")
        cls.addClassCleanup(watch.close)
        cls.traffic()
        cls.metrics = get(cls.proxy.admin, "/metrics")
        cls.families = set(re.findall(r"^# TYPE (\w+)", cls.metrics, re.MULTILINE))

    @classmethod
    def traffic(cls):
        Api(cls.proxy.address, "alice").json("GET", "/version")
        Kubectl(cls.proxy.address)("exec", "box", "--", "true")
        get(cls.proxy.address, "/")  # Plain HTTP: a failed handshake.

    def test_promtool_finds_nothing_in_the_metrics(self):
        self.assertIn('apilb_requests_total{class="short"', self.metrics)
        done = run("promtool", "check", "metrics", stdin=self.metrics.encode())
        self.assertEqual(done.stdout + done.stderr, "")

    def test_the_alert_rules_pass_their_tests_and_each_has_one(self):
        run("promtool", "test", "rules", MONITORING / "alerts.test.yaml")
        rules, tests = ((MONITORING / name).read_text() for name in ("alerts.yaml", "alerts.test.yaml"))
        self.assertEqual(set(re.findall(r"alert: (\w+)", rules)), set(re.findall(r'alertname="(\w+)"', tests)))

    def test_the_rules_ask_for_series_that_exist(self):
        rules = (MONITORING / "alerts.yaml").read_text()
        self.assertLessEqual(set(METRIC.findall(rules)), self.families)
        for label, values in re.findall(r'\b(state|reason|cause)[=!~]+"([^"]*)"', rules):
            for value in values.split("|"):
                self.assertIn(f'{label}="{value}"', self.metrics)

    def test_the_docs_list_every_metric_and_no_other(self):
        self.assertEqual(set(METRIC.findall((ROOT / "docs/monitoring.md").read_text())), self.families)

    def test_every_query_of_the_dashboard_has_data(self):
        address = f"127.0.0.1:{free_port()}"
        scrape = {"job_name": "apilb", "static_configs": [{"targets": [self.proxy.admin]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
        (WORK / "prometheus.yaml").write_text(json.dumps(config))
        flags = (f"--config.file={WORK}/prometheus.yaml", f"--storage.tsdb.path={WORK}/prometheus")
        self.enterContext(Process("prometheus", "prometheus", *flags, f"--web.listen-address={address}"))
        wait_for("Prometheus", lambda: "Ready" in get(address, "/-/ready"))

        def has_data(query):
            self.traffic()
            answer = json.loads(get(address, "/api/v1/query?" + urllib.parse.urlencode({"query": query})))
            self.assertEqual(answer["status"], "success", answer)
            return any(result["value"][1] != "NaN" for result in answer["data"]["result"])

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        self.assertGreater(len(queries), 10)
        for query in queries:
            query = query.replace("$instance", self.proxy.admin).replace("$__rate_interval", "1m")
            wait_for(f"data for {query}", lambda query=query: has_data(query), every=0.5)
