groups:
  - name: omni-gateway
    rules:
      # A stopped container leaves DNS, and its `up` series with it, so `up == 0` would never be true.
      - alert: GatewayDown
        expr: absent(gateway_broker_connected)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus reaches no API process.

      - alert: GatewayBrokerUnreachable
        expr: min by (instance) (gateway_broker_connected) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The API at {{ $labels.instance }} cannot reach Redis.

      - alert: GatewayModelHasNoWorker
        expr: max by (model) (gateway_ready_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker serves {{ $labels.model }}.

      - alert: GatewayErrors
        expr: |
          sum by (model) (rate(gateway_requests_total{outcome="error"}[5m]))
            / sum by (model) (rate(gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests for {{ $labels.model }} fail.

      - alert: GatewayRejections
        expr: |
          sum by (model) (rate(gateway_requests_total{outcome="rejected"}[5m]))
            / sum by (model) (rate(gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} get a 429.

      - alert: GatewayQueueSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(gateway_queue_wait_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs for {{ $labels.model }} wait over 1 s for a worker.

      - alert: GatewayFirstAudioSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(gateway_time_to_first_audio_seconds_bucket[5m]))) > 1.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: First audio from {{ $labels.model }} takes over 1.5 s.

      - alert: GatewayTurnsSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(gateway_turn_latency_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers wait over 2.5 s for {{ $labels.model }} to answer.

      - alert: GatewayUnderruns
        expr: |
          sum by (model) (rate(gateway_underruns_total[5m]))
            / sum by (model) (rate(gateway_time_to_first_audio_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Audio from {{ $labels.model }} has more than one gap in 20 replies.

      - alert: GatewayTokensSlow
        expr: histogram_quantile(0.95, sum by (model, le) (rate(gateway_time_per_output_token_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} writes more slowly than people speak."

      - alert: GatewayRequestsSlow
        expr: histogram_quantile(0.95, sum by (model, endpoint, le) (rate(gateway_request_duration_seconds_bucket[5m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 to {{ $labels.model }} takes over a minute.

      - alert: GatewayKeyUsageHigh
        expr: sum by (key) (rate(gateway_key_tokens_total[5m])) > 5000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The key {{ $labels.key }} uses over 5,000 tokens a second.

      - alert: GatewayRetries
        expr: sum by (model) (increase(gateway_retries_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs for {{ $labels.model }} keep being started again.

      - alert: GatewayKVCacheFull
        expr: gateway_worker_kv_used_bytes / (gateway_worker_kv_total_bytes > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV pool of {{ $labels.model }} at {{ $labels.instance }} is over 90% full.

      - alert: GatewayGPUMemoryFull
        expr: gateway_worker_gpu_memory_used_bytes / gateway_worker_gpu_memory_total_bytes > 0.97
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The memory of {{ $labels.device }} at {{ $labels.instance }} is over 97% full.

      - alert: GatewayEventLoopLagging
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(gateway_event_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The API at {{ $labels.instance }} runs over 100 ms late.
