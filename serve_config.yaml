# A plain Ray Serve config. docs/configuration.md describes the `args`.
http_options:
  host: 127.0.0.1
  port: 8000

# These count only when Serve first starts. rehost is correct without them, but slower.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # Ray's default of 30 makes every stop take that long.
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "2"
      # At Ray's default of 5, a busy machine kills the proxy as it starts, and the start fails.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
      # Ray's own request metrics, at their defaults, cost a fifth of a quick model's time.
      RAY_SERVE_HAPROXY_METRICS_ENABLED: "0"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "1000"
      # Each turn of the controller's loop visits every model. Its default is 0.1.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      # Ray's default is 4. One thread takes less CPU, and keeps up with several ingress replicas.
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # Ray's default, and four more lines for HAProxy. Without the first it misses that a caller has
      # left. The second tells rehost who is calling, since with no key only this machine is served.
      # The third keeps paths out of what HAProxy sends to syslog, since /key/KEY holds a key.
      # The fourth sends only failed requests there, which saves a datagram for each of the others.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n no option splice-request\n option forwardfor header X-Rehost-Caller\n log-format %ci,%b/%s,%HM,%ST,%B,%Ta,%ts\n option dontlog-normal"

applications:
  - name: ingress
    route_prefix: /
    import_path: rehost.deployments:ingress

  - name: sentiment
    route_prefix: null
    import_path: rehost.deployments:model
    args:
      source: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
      replicas: {min: 1, max: 2, target: 64}

  - name: word-count
    route_prefix: null
    import_path: rehost.deployments:model
    args:
      source: examples/word-count
