# Scrapes a server on this machine. The two files that it names go beside it: see docs/shipping.md.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: edgefleet # The rules know the job by this name.
    scrape_interval: 15s
    scheme: https
    authorization:
      credentials_file: token
    tls_config:
      ca_file: ca.pem
      server_name: localhost # Always in the certificate, unlike a replica's own address.
    static_configs:
      - targets: ["localhost:8400"]
