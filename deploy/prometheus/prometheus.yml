# Scrapes the daemons listed in targets.yml, and evaluates the alerts and recording rules in alerts.yml.
global:
  # `preflight --prometheus` sees what the last scrape saw, and ignores readings older than 90 s.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpuprobe
    file_sd_configs:
      - files: [targets.yml]
    # For daemons started with --web-config:
    # scheme: https
    # tls_config: {ca_file: ca.crt}
    # basic_auth: {username: prometheus, password_file: gpuprobe.password}
