"""Each load balancer's configuration. The peers are tuned for this traffic, and do the work that apilb does.

All verify the backend, keep its connections open, add X-Forwarded-For, write no access log and use the same cipher.
apilb runs with its defaults: identity, watch tracking, exec tracking and metrics are on.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .tools import Peer, Programs

Command = list[str | Path]
# What apilb and a Go apiserver choose. OpenSSL's default, AES-256, costs more.
CIPHER = "TLS_AES_128_GCM_SHA256"
APILB_CONFIG = "apilb.toml"


@dataclass(frozen=True)
class Setup:
    # Holds the certificates, and takes the configuration.
    folder: Path
    port: int
    # Addresses, with their ports.
    backends: Sequence[str]
    workers: int
    # The most client connections. The peers size tables from it.
    connections: int
    # The work is large transfers, for which the peers get buffers that would cost them memory on many small streams.
    bulk: bool = False
    # Clients have certificates, so the peers act as a front proxy, as apilb does by itself.
    certificate_users: bool = False
    # Backends come and go, so the peers check them each second, or try the next, as an operator would have them do.
    failover: bool = False

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name


@dataclass(frozen=True)
class Proxy:
    name: str
    program: str
    terminates: bool
    command: Callable[[Setup], Command]
    # Other configurations, for workloads in which it is not known which is best.
    alternatives: tuple["Proxy", ...] = ()


def apilb(program: Path, terminates: bool, setup: Setup, settings: str = "") -> Command:
    """`settings` are more lines for the pool, and any tables after it."""
    terminate = 'mode = "terminate"\ncertificates = [{ cert = "server.crt", key = "server.key" }]'
    passthrough = 'mode = "passthrough"'
    text = f"""
workers = {setup.workers}
control_socket = "{setup.folder}/apilb.sock"

[pools.api]
backends = {list(setup.backends)}
ca = "ca.crt"
client_ca = "ca.crt"
front_proxy = {{ cert = "front-proxy.crt", key = "front-proxy.key" }}
{settings}

[listeners.api]
address = "127.0.0.1:{setup.port}"
pool = "api"
{terminate if terminates else passthrough}
"""
    return [program, "run", "--config", setup.write(APILB_CONFIG, text)]


def nginx_http(peer: Peer, setup: Setup) -> Command:
    buffer = nginx_buffer(setup)
    names = """
  map $ssl_client_s_dn $user { ~(^|,)CN=(?<name>[^,]+) $name; }
  map $ssl_client_s_dn $group { ~(^|,)O=(?<name>[^,]+) $name; }"""
    verify = f"ssl_client_certificate {setup.folder}/ca.crt; ssl_verify_client on;"
    identity = f"""proxy_set_header X-Remote-User $user; proxy_set_header X-Remote-Group $group;
      proxy_ssl_certificate {setup.folder}/front-proxy.crt; proxy_ssl_certificate_key {setup.folder}/front-proxy.key;"""
    if not setup.certificate_users:
        names = verify = identity = ""
    # Buffering would hold watch events back.
    http = f"""{names}
  client_max_body_size 0; large_client_header_buffers 4 64k;
  map $http_upgrade $connection_upgrade {{ default Upgrade; '' ''; }}
  upstream api {{ {nginx_servers(setup)} keepalive 256; keepalive_requests 100000000; }}
  server {{
    {nginx_listen(peer, setup)} {verify}
    location / {{
      proxy_pass https://api; proxy_http_version 1.1;
      proxy_buffering off; proxy_request_buffering off; proxy_buffer_size {buffer}; proxy_buffers 8 {buffer};
      proxy_read_timeout 4h; {"proxy_next_upstream error timeout http_429 http_503;" if setup.failover else ""}
      proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
      proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade;
      proxy_ssl_protocols TLSv1.2 TLSv1.3; proxy_ssl_conf_command Ciphersuites {CIPHER};
      proxy_ssl_verify on; proxy_ssl_trusted_certificate {setup.folder}/ca.crt; proxy_ssl_name kubernetes;
      {identity}
    }}
  }}"""
    return nginx(peer, setup, "nginx-http", nginx_http_block(setup, http))


def nginx_tcp(peer: Peer, setup: Setup) -> Command:
    module = peer.stream_module
    stream = f"""stream {{
  upstream api {{ least_conn; {nginx_servers(setup)} }}
  proxy_buffer_size {nginx_buffer(setup)};
  server {{ listen 127.0.0.1:{setup.port} backlog=4096; proxy_pass api; proxy_timeout 4h; }}
}}"""
    return nginx(peer, setup, "nginx-tcp", stream, first=f"load_module {module};" if module else "")


def nginx(peer: Peer, setup: Setup, name: str, body: str, first: str = "") -> Command:
    text = f"""{first}
daemon off; {"user nobody nogroup;" if os.geteuid() == 0 else ""} worker_processes {setup.workers};
pid {setup.folder}/{name}.pid; error_log stderr;
events {{ worker_connections {setup.connections * 5 // 2}; }}
{body}
"""
    return [peer.path, "-e", "stderr", "-c", setup.write(f"{name}.conf", text)]


def nginx_servers(setup: Setup) -> str:
    # Otherwise one 429 from a cold cache takes a server out for 10 s.
    options = " max_fails=0" if setup.failover else ""
    return " ".join(f"server {address}{options};" for address in setup.backends)


def nginx_buffer(setup: Setup) -> str:
    return "128k" if setup.bulk else "16k"


def nginx_http_block(setup: Setup, body: str) -> str:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = " ".join(f"{kind}_temp_path {setup.folder}/{kind};" for kind in kinds)
    return f"http {{\n  access_log off; keepalive_requests 100000000;\n  {folders}{body}\n}}"


def nginx_listen(peer: Peer, setup: Setup) -> str:
    http2 = "; http2 on" if peer.version >= (1, 25, 1) else " http2"
    spread = " reuseport" if setup.workers > 1 else ""
    return f"""listen 127.0.0.1:{setup.port} backlog=4096{spread} ssl{http2};
    ssl_protocols TLSv1.2 TLSv1.3; ssl_conf_command Ciphersuites {CIPHER};
    ssl_certificate {setup.folder}/server.crt; ssl_certificate_key {setup.folder}/server.key;"""


def haproxy_http(peer: Peer, setup: Setup, other_protocol: bool = False) -> Command:
    # Large buffers and HTTP/1.1 to the backend suit bulk; the default buffers and HTTP/2 suit many small streams.
    alpn, buffer = "h2" if setup.bulk == other_protocol else "http/1.1", 65536 if setup.bulk else 16384
    tls, identity = f"ssl verify required ca-file {setup.folder}/ca.crt", ""
    if setup.certificate_users:
        tls += f" crt {setup.folder}/front-proxy.pem"
        identity = """http-request set-header X-Remote-User %[ssl_c_s_dn(CN)]
  http-request set-header X-Remote-Group %[ssl_c_s_dn(O)]"""
    client_certificates = f"ca-file {setup.folder}/ca.crt verify optional"
    sections = f"""  mode http
  http-reuse always
  {"retry-on conn-failure empty-response" if setup.failover else ""}
frontend api
  bind 127.0.0.1:{setup.port} ssl crt {setup.folder}/server.pem alpn h2,http/1.1 {client_certificates}
  option forwardfor
  http-request del-header x-remote- -m beg
  {identity}
  use_backend upgrades if {{ req.hdr(upgrade) -m found }}
  default_backend requests
backend requests
  option httpchk
  http-check send meth GET uri /readyz hdr X-Remote-User health-check
{haproxy_servers(setup, f"{tls} alpn {alpn} check check-ssl check-alpn http/1.1")}
backend upgrades
{haproxy_servers(setup, f"{tls} alpn http/1.1 track requests/NAME")}"""
    return haproxy(peer, setup, sections, buffer)


def haproxy_tcp(peer: Peer, setup: Setup) -> Command:
    sections = f"""listen api
  mode tcp
  bind 127.0.0.1:{setup.port}
  balance leastconn
  option splice-auto
  option httpchk GET /readyz
{haproxy_servers(setup, f"check check-ssl verify required ca-file {setup.folder}/ca.crt")}"""
    return haproxy(peer, setup, sections, buffer=65536)


def haproxy_servers(setup: Setup, options: str) -> str:
    """`/NAME` in the options stands for each server's own name."""
    return "\n".join(f"  server {each} {each} {options.replace('/NAME', f'/{each}')}" for each in setup.backends)


def haproxy(peer: Peer, setup: Setup, sections: str, buffer: int) -> Command:
    # Each of its checks costs a handshake.
    checks = "inter 1s fall 2 rise 2 on-marked-down shutdown-sessions" if setup.failover else "inter 1m"
    text = f"""global
  nbthread {setup.workers}
  maxconn {setup.connections}
  tune.bufsize {buffer}
  tune.pipesize 1048576
  ssl-default-bind-ciphersuites {CIPHER}
  ssl-default-server-ciphersuites {CIPHER}
defaults
  timeout connect 5s
  timeout check 10s
  option redispatch 1
  default-server {checks}
  timeout client 4h
  timeout server 4h
{sections}
"""
    return [peer.path, "-db", "-f", setup.write("haproxy.cfg", text)]


def lineup(programs: Programs) -> list[Proxy]:
    """Each program, once terminating and once in passthrough."""
    builds = [("apilb", programs.apilb), *programs.other_builds.items()]
    proxies = [
        Proxy(name, "apilb", mode, partial(apilb, path, mode)) for name, path in builds for mode in (True, False)
    ]
    for peer in programs.peers:
        proxy = partial(Proxy, peer.name, peer.program)
        if peer.program == "nginx":
            proxies += [proxy(True, partial(nginx_http, peer)), proxy(False, partial(nginx_tcp, peer))]
        else:
            other = proxy(True, partial(haproxy_http, peer, other_protocol=True))
            proxies += [proxy(True, partial(haproxy_http, peer), (other,)), proxy(False, partial(haproxy_tcp, peer))]
    return proxies
