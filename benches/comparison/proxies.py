"""Each load balancer's configuration. The peers are tuned for this traffic, and do the work that apilb does.

All verify the backend, keep its connections open, add X-Forwarded-For, write no access log and use the same cipher.
apilb runs with its defaults: identity, watch tracking, exec tracking and metrics are on.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .tools import Programs

Command = list[str | Path]
# What apilb and a Go apiserver choose. OpenSSL's default, AES-256, costs more.
CIPHER = "TLS_AES_128_GCM_SHA256"
APILB_CONFIG = "apilb.toml"


@dataclass(frozen=True)
class Setup:
    programs: Programs
    # Holds the certificates, and takes the configuration.
    folder: Path
    port: int
    backends: Sequence[int]
    workers: int
    # The most client connections. The peers size tables from it.
    connections: int
    # The work is large transfers, for which nginx gets buffers that would cost it memory on many small streams.
    bulk: bool = False

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name


@dataclass(frozen=True)
class Proxy:
    name: str
    program: str
    terminates: bool
    command: Callable[[Setup], Command]


def apilb(setup: Setup, terminates: bool) -> Command:
    terminate = 'mode = "terminate"\ncertificates = [{ cert = "server.crt", key = "server.key" }]'
    passthrough = 'mode = "passthrough"'
    text = f"""
workers = {setup.workers}
control_socket = "{setup.folder}/apilb.sock"

[pools.api]
backends = {[f"127.0.0.1:{port}" for port in setup.backends]}
ca = "ca.crt"
client_ca = "ca.crt"
front_proxy = {{ cert = "front-proxy.crt", key = "front-proxy.key" }}

[listeners.api]
address = "127.0.0.1:{setup.port}"
pool = "api"
{terminate if terminates else passthrough}
"""
    return [setup.programs.apilb, "run", "--config", setup.write(APILB_CONFIG, text)]


def nginx_http(setup: Setup) -> Command:
    buffer = nginx_buffer(setup)
    # Buffering would hold watch events back.
    http = f"""
  client_max_body_size 0; large_client_header_buffers 4 64k;
  map $http_upgrade $connection_upgrade {{ default Upgrade; '' ''; }}
  upstream api {{ server 127.0.0.1:{setup.backends[0]}; keepalive 256; keepalive_requests 100000000; }}
  server {{
    {nginx_listen(setup)}
    location / {{
      proxy_pass https://api; proxy_http_version 1.1;
      proxy_buffering off; proxy_request_buffering off; proxy_buffer_size {buffer}; proxy_buffers 8 {buffer};
      proxy_read_timeout 4h;
      proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
      proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade;
      proxy_ssl_protocols TLSv1.2 TLSv1.3; proxy_ssl_conf_command Ciphersuites {CIPHER};
      proxy_ssl_verify on; proxy_ssl_trusted_certificate {setup.folder}/ca.crt; proxy_ssl_name kubernetes;
    }}
  }}"""
    return nginx(setup, "nginx-http", nginx_http_block(setup, http))


def nginx_tcp(setup: Setup) -> Command:
    module = setup.programs.nginx_stream_module
    stream = f"""stream {{
  upstream api {{ least_conn; server 127.0.0.1:{setup.backends[0]}; }}
  proxy_buffer_size {nginx_buffer(setup)};
  server {{ listen 127.0.0.1:{setup.port} backlog=4096; proxy_pass api; proxy_timeout 4h; }}
}}"""
    return nginx(setup, "nginx-tcp", stream, first=f"load_module {module};" if module else "")


def nginx(setup: Setup, name: str, body: str, first: str = "") -> Command:
    text = f"""{first}
daemon off; {"user nobody nogroup;" if os.geteuid() == 0 else ""} worker_processes {setup.workers};
pid {setup.folder}/{name}.pid; error_log stderr;
events {{ worker_connections {setup.connections * 5 // 2}; }}
{body}
"""
    return [setup.programs.nginx, "-e", "stderr", "-c", setup.write(f"{name}.conf", text)]


def nginx_buffer(setup: Setup) -> str:
    return "128k" if setup.bulk else "16k"


def nginx_http_block(setup: Setup, body: str) -> str:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = " ".join(f"{kind}_temp_path {setup.folder}/{kind};" for kind in kinds)
    return f"http {{\n  access_log off; keepalive_requests 100000000;\n  {folders}{body}\n}}"


def nginx_listen(setup: Setup) -> str:
    http2 = "; http2 on" if setup.programs.nginx_version >= (1, 25, 1) else " http2"
    spread = " reuseport" if setup.workers > 1 else ""
    return f"""listen 127.0.0.1:{setup.port} backlog=4096{spread} ssl{http2};
    ssl_protocols TLSv1.2 TLSv1.3; ssl_conf_command Ciphersuites {CIPHER};
    ssl_certificate {setup.folder}/server.crt; ssl_certificate_key {setup.folder}/server.key;"""


def haproxy_http(setup: Setup, alpn: str, buffer: int) -> Command:
    server = f"server api 127.0.0.1:{setup.backends[0]} ssl verify required ca-file {setup.folder}/ca.crt"
    client_certificates = f"ca-file {setup.folder}/ca.crt verify optional"
    sections = f"""  mode http
  http-reuse always
frontend api
  bind 127.0.0.1:{setup.port} ssl crt {setup.folder}/server.pem alpn h2,http/1.1 {client_certificates}
  option forwardfor
  http-request del-header x-remote- -m beg
  use_backend upgrades if {{ req.hdr(upgrade) -m found }}
  default_backend requests
backend requests
  option httpchk GET /readyz
  {server} alpn {alpn} check check-ssl check-alpn http/1.1 inter 1s
backend upgrades
  {server} alpn http/1.1 track requests/api"""
    return haproxy(setup, sections, buffer)


def haproxy_tcp(setup: Setup) -> Command:
    sections = f"""listen api
  mode tcp
  bind 127.0.0.1:{setup.port}
  balance leastconn
  option splice-auto
  option httpchk GET /readyz
  server api 127.0.0.1:{setup.backends[0]} check check-ssl verify required ca-file {setup.folder}/ca.crt inter 1s"""
    return haproxy(setup, sections, buffer=65536)


def haproxy(setup: Setup, sections: str, buffer: int) -> Command:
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
  timeout client 4h
  timeout server 4h
{sections}
"""
    return [setup.programs.haproxy, "-db", "-f", setup.write("haproxy.cfg", text)]


APILB = Proxy("apilb", "apilb", True, lambda setup: apilb(setup, terminates=True))
PROXIES = [
    APILB,
    Proxy("nginx", "nginx", True, nginx_http),
    # Large buffers and HTTP/1.1 to the backend suit bulk; the default buffers and HTTP/2 suit many small streams.
    Proxy("HAProxy", "haproxy", True, lambda setup: haproxy_http(setup, "http/1.1", buffer=65536)),
    Proxy("HAProxy h2", "haproxy", True, lambda setup: haproxy_http(setup, "h2", buffer=16384)),
    Proxy("apilb", "apilb", False, lambda setup: apilb(setup, terminates=False)),
    Proxy("nginx", "nginx", False, nginx_tcp),
    Proxy("HAProxy", "haproxy", False, haproxy_tcp),
]
