"""For any certificate or token, the apiserver says the same of a user through apilb as it does directly."""

import base64
import http.client
import json
import ssl
import unittest

from harness import CA, PKI, Mode, cluster, note
from harness.forge import (
    BMP, CLIENT_AUTH, CN, IA5, NUMERIC, PRINTABLE, SERVER_AUTH, TELETEX, UID, UNIVERSAL, ORG,
    attribute, authority, dns_names, extension, is_ca, issue, oid, sequence, tlv, usages,
)  # fmt: skip
from harness.pki import TOKEN

REVIEW = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
NO_HANDSHAKE = ("no handshake", None)


def review(address, files=None, headers=(), version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cafile=CA)
    context.maximum_version = version
    context.set_ciphers("DEFAULT:@SECLEVEL=0")  # Or OpenSSL would not send the weak ones.
    if files:
        context.load_cert_chain(*files)
    body = b'{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}'
    connection = http.client.HTTPSConnection(address, context=context, timeout=60)
    try:
        connection.putrequest("POST", REVIEW)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(body)), *headers]:
            connection.putheader(name, value)
        connection.endheaders(body)
        response = connection.getresponse()
        answer = json.load(response)
        return response.status, answer["status"]["userInfo"] if response.status == 201 else None
    except (ssl.SSLError, ConnectionError):
        return NO_HANDSHAKE
    finally:
        connection.close()


def bearer(token):
    return ("Authorization", f"Bearer {token}")


def certificates():
    """Each is its name, whether the apiserver takes it, and its files."""
    ca, name, dev = authority("ca"), attribute(CN, "zed"), attribute(ORG, "dev")

    def user(*rdns, **fields):
        return issue(ca, *(rdns or (dev, name)), **fields).files()

    def having(*extensions):
        return user(extensions=extensions)

    def below(*middle, leaf=(), **fields):
        intermediate = issue(ca, attribute(CN, "middle"), extensions=middle, **fields)
        return issue(intermediate, dev, name, extensions=leaf).files(intermediate)

    def constraint(which, tag, value, critical=True):
        return extension(30, sequence(tlv(which, sequence(tlv(tag, value)))), critical)

    def alt_name(tag, value, critical=False):
        return [extension(17, sequence(tlv(tag, value)), critical)]

    def policy(number):
        return extension(32, sequence(sequence(oid(f"1.2.{number}"))))

    yield "plain", True, having(usages(CLIENT_AUTH))
    yield "version 1", True, user(version=1)
    yield "version 2 with an extension that would forbid it", True, user(version=2, extensions=[usages(SERVER_AUTH)])
    yield "marked as a CA", True, having(is_ca())
    yield "the CA itself", True, (PKI / "ca.crt", PKI / "ca.key")
    for kind in ("rsa", "ed25519", "P-384", "P-521"):
        yield f"key {kind}", True, user(kind=kind)
        yield f"intermediate with key {kind}", True, below(is_ca(), kind=kind)
    yield "intermediate with key rsa1024", True, below(is_ca(), kind="rsa1024")
    for digest in ("sha384", "sha512", "pss", "sha1"):
        yield f"signed with {digest}", digest != "sha1", user(digest=digest)
    yield "serial 0", True, user(serial=0)
    yield "negative serial", False, user(serial=0x80)
    yield "expired", False, user(years=(2000, 2001))
    yield "not yet valid", False, user(years=(2199, 2200))
    yield "valid from 1950 to 9999", True, user(years=(1950, 9999))

    yield "no name", False, user(dev)
    yield "two names", True, user(attribute(CN, "admin"), name)
    yield "two names, the last empty", False, user(name, attribute(CN, ""))
    yield "groups in one RDN", True, user(attribute(ORG, "b") + attribute(ORG, "a") + name)
    yield "a group twice", True, user(dev, dev, name)
    yield "300 groups", True, user(*(attribute(ORG, f"group-{n}") for n in range(300)), name)
    yield "a group with marks", True, user(attribute(ORG, 'a, b;"c"%2F\\'), name)
    yield "a name that is not ASCII", True, user(attribute(ORG, "日本"), attribute(CN, "jörg"))
    yield "a name with a no-break space at its end", True, user(attribute(CN, "admin\u00a0"))
    yield "a group with a no-break space at its end", True, user(attribute(ORG, "system:masters\u00a0"), name)
    yield "the group system:authenticated", True, user(attribute(ORG, "system:authenticated"), dev, name)
    yield "the group system:unauthenticated", True, user(attribute(ORG, "system:unauthenticated"), name)
    yield "the name system:anonymous", True, user(attribute(CN, "system:anonymous"))
    yield "two UIDs", False, user(attribute(UID, "1"), attribute(UID, "2"), name)
    yield "an empty UID", False, user(attribute(UID, ""), name)
    for tag, value in ((PRINTABLE, b"a b*&"), (IA5, b"a@b"), (NUMERIC, b"1 2"), (TELETEX, b"a_b"), (BMP, b"\0j\0\xf6")):
        yield f"string type {tag}", True, user(attribute(CN, value, tag))
    yield "Latin-1 in a TeletexString", True, user(attribute(CN, b"j\xf6rg", TELETEX))
    yield "a bad PrintableString", False, user(attribute(CN, "a_b", PRINTABLE))
    yield "a UniversalString", False, user(attribute(CN, b"\0\0\0a", UNIVERSAL))

    yield "for servers", False, having(usages(SERVER_AUTH))
    yield "for any use", True, having(usages("2.5.29.37.0"))
    yield "for an unknown use", False, having(usages("1.2.3"))
    yield "an empty list of uses", True, having(usages())
    yield "a key usage without signatures", True, having(extension(15, tlv(3, b"\0\x20"), critical=True))
    yield "an unknown extension", True, having(extension(99, tlv(5)))
    yield "an unknown critical extension", False, having(extension(99, tlv(5), critical=True))
    yield "a critical key identifier", False, having(extension(14, tlv(4, b"a"), critical=True))
    yield "a wrong authority key identifier", True, having(extension(35, sequence(tlv(0x80, b"a"))))
    yield "a critical list of unknown names", False, having(*alt_name(0x88, b"\x2a", critical=True))
    yield "an address of 5 bytes", False, having(*alt_name(0x87, b"12345"))
    # OpenSSL will not present these as a leaf.
    yield "an extension twice", False, below(is_ca(), is_ca())
    yield "a bad CRL distribution point", False, below(is_ca(), extension(31, sequence(tlv(5))))
    yield "a bad policy constraint", False, having(extension(36, sequence(tlv(0x80))))
    for uri, taken in {"spiffe://a.test/b": True, "urn:a:b": True, "https://a..test": False, "https://a/%zz": False,
                       "https://a b/": False, "https://a:b/": False, ":a": False}.items():  # fmt: skip
        yield f"the URI {uri}", taken, having(*alt_name(0x86, uri.encode()))

    yield "self-signed", False, issue(None, dev, name).files()
    twin = issue(None, attribute(CN, "kubernetes", PRINTABLE), extensions=[is_ca()])
    yield "from another CA of the same name", False, issue(twin, dev, name).files(twin)
    yield "from etcd's CA", False, issue(authority("etcd/ca"), dev, name).files()
    yield "from the front proxy's CA", False, issue(authority("front-proxy-ca"), dev, name).files()
    yield "issued by a user", False, below(usages(CLIENT_AUTH))
    yield "issued by a user of version 1", False, below(version=1)
    yield "an expired intermediate", False, below(is_ca(), years=(2000, 2001))
    yield "an intermediate for servers", False, below(is_ca(), usages(SERVER_AUTH), leaf=[usages(CLIENT_AUTH)])
    yield "an intermediate that may not sign", False, below(is_ca(), extension(15, tlv(3, b"\0\x80")))
    yield "an intermediate with path length 0", True, below(is_ca(0))
    for length in (0, 1):
        upper = issue(ca, attribute(CN, "upper"), extensions=[is_ca(length)])
        lower = issue(upper, attribute(CN, "lower"), extensions=[is_ca()])
        yield f"two intermediates, path length {length}", length == 1, issue(lower, name).files(lower, upper)
    yield "intermediates out of order, among strays", True, issue(lower, name).files(twin, upper, ca, lower)
    yield "a missing intermediate", False, issue(lower, name).files(lower)
    yield "beside a malformed stray", False, issue(ca, name).files(issue(None, name, serial=0x80))

    permit, exclude = constraint(0xA0, 0x82, b"a.test"), constraint(0xA1, 0x82, b"a.test")
    yield "a permitted name", True, below(is_ca(), permit, leaf=[dns_names("b.a.test")])
    yield "a name that is not permitted", False, below(is_ca(), permit, leaf=[dns_names("ba.test")])
    yield "no name under constraints", True, below(is_ca(), permit)
    yield "an excluded name", False, below(is_ca(), exclude, leaf=[dns_names("A.test")])
    network = constraint(0xA0, 0x87, bytes([10, 0, 0, 0, 255, 0, 0, 0]))
    yield "a permitted address", True, below(is_ca(), network, leaf=alt_name(0x87, bytes([10, 1, 1, 1])))
    yield "an address outside", False, below(is_ca(), network, leaf=alt_name(0x87, bytes([11, 1, 1, 1])))
    yield (
        "a mailbox outside",
        False,
        below(is_ca(), constraint(0xA0, 0x81, b"a.test"), leaf=alt_name(0x81, b"z@b.test")),
    )
    yield "a URI inside", True, below(is_ca(), constraint(0xA0, 0x86, b"a.test"), leaf=alt_name(0x86, b"x://a.test/"))
    for critical in (True, False):
        directory = constraint(0xA0, 0xA4, sequence(), critical)
        yield f"a directory constraint, critical {critical}", not critical, below(is_ca(), directory)
    required, later = (extension(36, sequence(tlv(0x80, bytes([skip])))) for skip in (0, 5))
    any_policy = extension(32, sequence(sequence(oid("2.5.29.32.0"))))
    mapping = extension(33, sequence(sequence(oid("1.2.1"), oid("1.2.2"))))
    yield "a required policy", True, below(is_ca(), required, policy(1), leaf=[policy(1)])
    yield "another than the required policy", False, below(is_ca(), required, policy(1), leaf=[policy(2)])
    yield "a policy that is required further down", True, below(is_ca(), later)
    yield "a required policy under any policy", True, below(is_ca(), required, any_policy, leaf=[policy(2)])
    yield "any policy for a required one", True, below(is_ca(), required, policy(1), leaf=[any_policy])
    inhibit = extension(54, tlv(2, b"\0"))
    yield "any policy, inhibited", False, below(is_ca(), required, inhibit, policy(1), leaf=[any_policy])
    yield "a mapped policy", True, below(is_ca(), required, policy(1), mapping, leaf=[policy(2)])
    yield "a policy that was mapped away", False, below(is_ca(), required, policy(1), mapping, leaf=[policy(1)])


def header_sets():
    protocol = "base64url.bearer.authorization.k8s.io." + base64.urlsafe_b64encode(TOKEN.encode()).decode().rstrip("=")
    yield []
    for value in (f"Bearer {TOKEN}", f"bearer {TOKEN}", f"Bearer  {TOKEN}", f"Bearer {TOKEN} more", f"Bearer\t{TOKEN}",
                  TOKEN, "Bearer", "Bearer wrong", "Bearer " + "x" * 65536, "Basic YTpi", ""):  # fmt: skip
        yield [("Authorization", value)]
    yield [bearer("wrong"), bearer(TOKEN)]
    yield [bearer(TOKEN), bearer("wrong")]
    yield [("Authorization", "Basic YTpi"), bearer(TOKEN)]
    yield [("Sec-WebSocket-Protocol", protocol)]
    yield [("X-Remote-User", "admin"), ("X-Remote-Group", "system:masters")]
    yield [bearer(TOKEN), ("X-Remote-User", "admin"), ("x-remote-extra-scopes", "all")]
    yield [bearer(TOKEN), ("Impersonate-User", "other"), ("Impersonate-Group", "ops")]


class Identity(unittest.TestCase):
    def setUp(self):
        cluster().wait_ready()
        self.direct, self.proxy = cluster().apiservers[0].address, cluster().proxies[Mode.TERMINATE].address

    def compare(self, **how):
        direct = review(self.direct, **how)
        self.assertEqual(review(self.proxy, **how), direct)
        return direct

    def test_each_certificate_means_the_same(self):
        cases = list(certificates())
        for name, taken, files in cases:
            with self.subTest(name):
                self.assertEqual(self.compare(files=files)[0] in (201, 403), taken)
                self.compare(files=files, version=ssl.TLSVersion.TLSv1_2)
                self.compare(files=files, headers=[bearer(TOKEN)])
        note(f"identity: {len(cases)} certificates compared, each over TLS 1.3, over TLS 1.2 and with a token")

    def test_each_token_means_the_same_with_a_good_a_bad_and_no_certificate(self):
        ca, name = authority("ca"), attribute(CN, "zed")
        kinds = {"none": None, "good": issue(ca, name).files(), "bad": issue(ca, name, years=(2000, 2001)).files()}
        for kind, files in kinds.items():
            for headers in header_sets():
                with self.subTest(certificate=kind, headers=str(headers).replace(TOKEN, "TOKEN")[:100]):
                    self.compare(files=files, headers=headers)

    def test_a_weak_signature_makes_no_user(self):
        # Not compared: an apiserver's handshake may keep OpenSSL from sending these at all.
        for digest in ("md5", "sha224"):
            files = issue(authority("ca"), attribute(CN, "zed"), digest=digest).files()
            self.assertIn(review(self.direct, files)[0], (401, 403))
            self.assertEqual(review(self.proxy, files)[0], 401)

    def test_a_name_that_no_header_can_carry_is_refused(self):
        odd = (attribute(ORG, "system:masters "), attribute(CN, " admin"), attribute(CN, "a\nb"), attribute(CN, "a\0b"),
               attribute(ORG, ""))  # fmt: skip
        for rdn in odd:
            with self.subTest(rdn):
                files = issue(authority("ca"), attribute(CN, "zed"), rdn).files()
                self.assertEqual([review(self.direct, files)[0], review(self.proxy, files)[0]], [201, 401])

    def test_only_the_uid_is_lost_where_the_apiserver_reads_it_from_no_header(self):
        files = issue(authority("ca"), attribute(UID, "7"), attribute(CN, "zed")).files()
        status, user = review(self.direct, files)
        self.assertEqual(user.pop("uid"), "7")
        self.assertEqual(review(self.proxy, files), (status, user))

    def test_the_front_proxys_own_certificate_asserts_nobody(self):
        how = {
            "files": (PKI / "front-proxy-client.crt", PKI / "front-proxy-client.key"),
            "headers": [("X-Remote-User", "a")],
        }
        self.assertEqual([review(self.direct, **how)[0], review(self.proxy, **how)[0]], [201, 401])
