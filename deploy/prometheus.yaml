global:
  scrape_interval: 15s
scrape_configs:
  - job_name: moed
    # The name stands for every server.
    dns_sd_configs:
      - {names: [moed], type: A, port: 9464}
