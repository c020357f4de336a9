# promtool test rules alerts.test.yaml
# In each case instance "a" has the fault, and instance "b" comes close to it and must stay quiet.
rule_files: [alerts.yaml]
tests:
  - name: a process that is gone, and one that only restarts
    interval: 1m
    input_series:
      - { series: 'up{job="apilb", instance="a"}', values: 1 0 0 0 }
      - { series: 'up{job="apilb", instance="b"}', values: 1 1 1 0 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="ApilbDown", instance="a"}', value: 1 }]

  - name: a pool with no backend, and one with one of two
    interval: 1m
    input_series:
      - { series: 'apilb_backend_state{instance="a", pool="api", backend="x", state="ready"}', values: 0x20 }
      - { series: 'apilb_backend_state{instance="a", pool="api", backend="x", state="unreachable"}', values: 1x20 }
      - { series: 'apilb_ready{instance="a"}', values: 0x20 }
      - { series: 'apilb_backend_state{instance="b", pool="api", backend="x", state="ready"}', values: 0x20 }
      - { series: 'apilb_backend_state{instance="b", pool="api", backend="y", state="ready"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: [{ labels: '{alertname="ApilbPoolHasNoBackend", instance="a"}', value: 1 }]
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="ApilbPoolHasNoBackend", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbBackendOutOfService", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbBackendOutOfService", instance="b"}', value: 1 }
    alert_rule_test:
      - alertname: ApilbPoolHasNoBackend
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: api }
            exp_annotations:
              summary: Pool api on a has no ready backend.
              description: apilb status gives each backend's reason.

  - name: states that last, and states that pass
    interval: 1m
    input_series:
      - { series: 'apilb_ready{instance="a"}', values: 0x6 }
      - { series: 'apilb_ready{instance="b"}', values: 1x5 0 }
      - { series: 'apilb_backend_front_proxy_refused{instance="a"}', values: 1x6 }
      - { series: 'apilb_backend_front_proxy_refused{instance="b"}', values: 0x5 1 }
      - { series: 'apilb_reload_failed{instance="a"}', values: 1x6 }
      - { series: 'apilb_reload_failed{instance="b"}', values: 0x3 1x2 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ApilbNotReady", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbFrontProxyRefused", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbReloadRefused", instance="a"}', value: 1 }

  - name: rates
    interval: 1m
    input_series:
      - { series: 'apilb_requests_total{instance="a", class="short", verb="get", code="2xx"}', values: 0+1000x15 }
      - { series: 'apilb_errors_total{instance="a", reason="no_backend"}', values: 0+20x15 }
      - { series: 'apilb_requests_total{instance="b", class="short", verb="get", code="2xx"}', values: 0+1000x15 }
      - { series: 'apilb_errors_total{instance="b", reason="no_backend"}', values: 0+5x15 }
      - { series: 'apilb_errors_total{instance="b", reason="bad_request"}', values: 0+500x15 }
      - { series: 'apilb_handshake_failures_total{instance="a", side="client", cause="expired"}', values: 0+12x15 }
      - { series: 'apilb_handshake_failures_total{instance="b", side="client", cause="expired"}', values: 0+3x15 }
      - { series: 'apilb_handshake_failures_total{instance="b", side="client", cause="closed_early"}', values: 0+60x15 }
      - { series: 'apilb_connections_refused_total{instance="a", limit="connections"}', values: 0x14 9 }
      - { series: 'apilb_connections_refused_total{instance="b", limit="connections"}', values: 0 9x14 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="ApilbRequestsFailing", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbHandshakesFailing", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbConnectionsRefused", instance="a"}', value: 1 }

  - name: a flood that lasts and a rush that passes; a backend that fails, and one that only throttles
    interval: 1m
    input_series:
      - { series: 'apilb_protection_queued{instance="a", pool="api"}', values: 0x8 140x7 }
      - { series: 'apilb_errors_total{instance="a", reason="overloaded"}', values: 0x8 0+60x7 }
      - { series: 'apilb_protection_queued{instance="b", pool="api"}', values: 2x11 900x3 }
      - { series: 'apilb_backend_responses_total{instance="a", backend="x", code="2xx"}', values: 0+1000x15 }
      - { series: 'apilb_backend_responses_total{instance="a", backend="x", code="5xx"}', values: 0+60x15 }
      - { series: 'apilb_backend_responses_total{instance="b", backend="x", code="5xx"}', values: 0+40x15 }
      - { series: 'apilb_backend_responses_total{instance="b", backend="x", code="429"}', values: 0+1000x15 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="ApilbFlood", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbBackendErrors", instance="a"}', value: 1 }

  - name: certificates with 29, 6 and 31 days left
    interval: 1m
    input_series:
      - { series: 'apilb_certificate_expiry_timestamp_seconds{instance="a", file="x"}', values: 2505600x1 }
      - { series: 'apilb_certificate_expiry_timestamp_seconds{instance="a", file="y"}', values: 518400x1 }
      - { series: 'apilb_certificate_expiry_timestamp_seconds{instance="b", file="x"}', values: 2678400x1 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="ApilbCertificateEnds", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbCertificateEndsSoon", instance="a"}', value: 1 }

  - name: a revocation list that is overdue, and one that is not
    interval: 1m
    input_series:
      - { series: 'apilb_crl_next_update_timestamp_seconds{instance="a", file="x"}', values: 30x1 }
      - { series: 'apilb_crl_next_update_timestamp_seconds{instance="b", file="x"}', values: 3600x1 }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="ApilbCrlOverdue", instance="a"}', value: 1 }

  - name: one panic and one lost line, and counters that only a handover reset
    interval: 1m
    input_series:
      - { series: 'apilb_panics_total{instance="a"}', values: 0x4 1x30 }
      - { series: 'apilb_log_lines_dropped_total{instance="a"}', values: 0x4 1x30 }
      - { series: 'apilb_panics_total{instance="b"}', values: 3x4 0x30 }
      - { series: 'apilb_log_lines_dropped_total{instance="b"}', values: 900x4 0x30 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="ApilbPanics", instance="a"}', value: 1 }
          - { labels: '{alertname="ApilbLogLinesDropped", instance="a"}', value: 1 }
      - expr: *firing
        eval_time: 25m
        exp_samples: []
