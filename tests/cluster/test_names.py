"""However a client spells and combines its credentials, apilb's log names whom the audit log names, or an address."""

import base64
import json
import os
import random
import unittest

from harness import WORK, Api, Mode, Proxy, cluster, note, wait_for
from harness.pki import TOKEN

SEED = int(os.environ.get("SEED", "1"))
REQUESTS = 400
PROTOCOL = "base64url.bearer.authorization.k8s.io."


def encode(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def account_token(admin, name):
    accounts = "/api/v1/namespaces/audited/serviceaccounts"
    admin.json("POST", accounts, {"metadata": {"name": name}})
    return admin.json("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]


def forged(token):
    """Another account's claims under this token's header and signature."""
    header, payload, signature = token.split(".")
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    claims["sub"] = "system:serviceaccount:audited:forged"
    return f"{header}.{encode(json.dumps(claims))}.{signature}"


def respell(draw, token, tokens):
    at = draw.randrange(1, len(token))
    spellings = [token[:at] + inserted + token[at:] for inserted in ("\t", "\u00a0", " ", "=")]
    return draw.choice([token] * 5 + [*spellings, f"{token} {draw.choice(tokens)}", f"{token}\u00a0", f"{token}="])


def credentials(draw, tokens):
    headers = {}
    if draw.random() < 0.8:
        scheme = draw.choice(["Bearer "] * 5 + ["bEARER ", "\u00a0Bearer ", "Bearer  ", "Basic "])
        headers["Authorization"] = (scheme + respell(draw, draw.choice(tokens), tokens)).encode()
    if draw.random() < 0.3:
        headers["Sec-WebSocket-Protocol"] = f"a, {PROTOCOL}{encode(respell(draw, draw.choice(tokens), tokens))}"
        headers.update({"Connection": "Upgrade", "Upgrade": draw.choice(["websocket", "WebSocket", "other"])})
    return headers


def lines(path, holding=""):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1] if holding in line]


class Names(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cluster().wait_ready()
        cls.apiserver = cluster().apiservers[0]
        admin = cls.apiserver.api()
        admin.json("POST", "/api/v1/namespaces", {"metadata": {"name": "audited"}})
        first, second = (account_token(admin, name) for name in ("first", "second"))
        cls.tokens = [TOKEN, first, second, forged(first), "made-up"]

    def send_all(self, rules=""):
        """For each request: its status, its line in apilb's log, and the user in the audit log, if it is there."""
        access, draw, statuses = WORK / f"{self.id()}.log", random.Random(SEED), {}
        with Proxy(Mode.TERMINATE, [self.apiserver.address], f'[log]\naccess = "{access}"\n') as proxy:
            for rule in rules.split():
                proxy.command("block", rule)
            for number in range(REQUESTS):
                mark = f"{self.id()}-{number}"
                headers = {**credentials(draw, self.tokens), "User-Agent": mark}
                method, path = draw.choice([("GET", "/api"), ("GET", "/api/v1/nodes"), ("OPTIONS", "*")])
                api = Api(proxy.address, draw.choice([None, None, None, "alice"]))
                statuses[mark] = api.call(method, path, headers=headers)[0]
            wait_for("the last line", lambda: len(lines(access)) == REQUESTS)
        events = lines(self.apiserver.audit_log, self.id())
        audited = {event["userAgent"]: event["user"].get("username") for event in events}
        return [(statuses[line["user_agent"]], line, audited.get(line["user_agent"])) for line in lines(access)]

    def test_the_log_has_the_audit_logs_name_or_an_address(self):
        named = set()
        for status, line, audited in self.send_all():
            # Go's server answers OPTIONS * itself, so there a name is what earlier answers have shown.
            if line["method"] == "OPTIONS":
                self.assertNotIn("forged", line["who"], f"seed {SEED}")
            elif not line["who"].startswith("address:"):
                self.assertEqual((line["who"], line["user"]), (f"user:{audited}", audited), f"seed {SEED}: {status}")
                named.add(audited.rpartition(":")[2])
        note(f"named: {sorted(named)}")
        self.assertEqual(named, {"alice", "carol", "first", "second"})

    def test_no_spelling_gets_a_blocked_user_to_the_apiserver(self):
        results = self.send_all("user:carol user:system:serviceaccount:audited:first")
        reached = {audited.rpartition(":")[2] for _, _, audited in results if audited}
        self.assertEqual(reached, {"alice", "second"}, f"seed {SEED}")
