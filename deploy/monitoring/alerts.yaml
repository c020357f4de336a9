# Prometheus alert rules for apilb. They expect it to be scraped under the job "apilb"; see docs/monitoring.md.
groups:
  - name: apilb
    rules:
      - alert: ApilbDown
        expr: up{job="apilb"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "apilb on {{ $labels.instance }} does not answer."
          description: "Look at the service and its log on that host."

      - alert: ApilbPoolHasNoBackend
        expr: sum without (backend, state) (apilb_backend_state{state="ready"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.instance }} has no ready backend."
          description: "apilb status gives each backend's reason."

      # When no name resolves, no backend has a series for the rule above to see.
      - alert: ApilbNotReady
        expr: apilb_ready == 0 unless on (job, instance) apilb_backend_state
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "apilb on {{ $labels.instance }} has no backend at all."
          description: "apilb status lists the names that do not resolve."

      # Longer than a restart takes. A drain that was forgotten fires too.
      - alert: ApilbBackendOutOfService
        expr: sum without (state) (apilb_backend_state{state="ready"}) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} of pool {{ $labels.pool }} is out of service for {{ $labels.instance }}."
          description: "apilb status gives the reason."

      - alert: ApilbFrontProxyRefused
        expr: apilb_backend_front_proxy_refused == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Backend {{ $labels.backend }} refuses the front-proxy identity of {{ $labels.instance }}."
          description: "It cannot serve clients that have a certificate. apilb status names the apiserver flag to fix."

      - alert: ApilbRequestsFailing
        expr: >-
          sum without (reason) (rate(apilb_errors_total{reason=~"no_backend|backend_failed|front_proxy_refused"}[5m]))
          / sum without (class, verb, code) (rate(apilb_requests_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests through {{ $labels.instance }} get no backend's answer."
          description: "apilb_errors_total has the reasons."

      - alert: ApilbBackendErrors
        expr: >-
          sum without (code) (rate(apilb_backend_responses_total{code=~"5xx|failed"}[5m]))
          / sum without (code) (rate(apilb_backend_responses_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} fails {{ $value | humanizePercentage }} of the requests of {{ $labels.instance }}."
          description: "Look at that apiserver's log. apilb drain takes it out of service."

      # Longer than the rush after an outage, which the same queue lets back in.
      - alert: ApilbFlood
        expr: >-
          avg_over_time(apilb_protection_queued[1m]) > 5
          or rate(apilb_errors_total{reason="overloaded"}[2m]) > 0.1 unless on (job, instance) avg_over_time(apilb_protection_queued[1m]) > 5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "apilb on {{ $labels.instance }} is holding back more large lists than the apiservers can serve."
          description: "apilb top on that host names the client."

      # closed_early is what a TCP health check looks like.
      - alert: ApilbHandshakesFailing
        expr: rate(apilb_handshake_failures_total{cause!="closed_early"}[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Handshakes fail on the {{ $labels.side }} side of {{ $labels.instance }}: {{ $labels.cause }}."
          description: "apilb status shows the peers, the certificates and the fix."

      - alert: ApilbConnectionsRefused
        expr: increase(apilb_connections_refused_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "apilb on {{ $labels.instance }} refuses connections at its limit of {{ $labels.limit }}."
          description: "Raise that limit, or add instances."

      - alert: ApilbPanics
        expr: increase(apilb_panics_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "apilb on {{ $labels.instance }} has panicked, which ended a connection or a request."
          description: "That is a bug. Its log has the message and the place; please report it."

      - alert: ApilbLogLinesDropped
        expr: increase(apilb_log_lines_dropped_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "apilb on {{ $labels.instance }} is losing log lines, so its logs have gaps."
          description: "The disk or the journal is full or slow. apilb status names an access log that cannot be written."

      - alert: ApilbReloadRefused
        expr: apilb_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "apilb on {{ $labels.instance }} runs older settings than its files hold, and might not start again."
          description: "apilb check says what is wrong with them."

      - alert: ApilbCrlOverdue
        expr: apilb_crl_next_update_timestamp_seconds < time()
        labels: { severity: warning }
        annotations:
          summary: "The revocation list {{ $labels.file }} on {{ $labels.instance }} is past its next update."
          description: "It still revokes, but may lack later revocations. Replace the file; apilb picks it up by itself."

      - alert: ApilbCertificateEnds
        expr: apilb_certificate_expiry_timestamp_seconds - time() < 30 * 86400 >= 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} ends within 30 days."
          description: "Replace the file; apilb picks it up by itself."

      - alert: ApilbCertificateEndsSoon
        expr: apilb_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} ends within 7 days, or has ended."
          description: "Replace the file; apilb picks it up by itself."
