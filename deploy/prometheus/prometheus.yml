global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Docker's DNS answers each of these names with the address of every replica.
scrape_configs:
  - job_name: gateway-api
    authorization: {credentials_file: /run/secrets/metrics_key}
    dns_sd_configs:
      - {names: [api], type: A, port: 8000, refresh_interval: 5s}
  - job_name: gateway-worker
    dns_sd_configs:
      - {names: [workers], type: A, port: 9100, refresh_interval: 5s}
