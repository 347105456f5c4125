groups:
  # Each replica gives these figures for itself.
  - name: edgefleet-server
    rules:
      - alert: EdgefleetDown
        expr: absent(up{job="edgefleet"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No server can be scraped. Devices keep serving, but get no updates.

      - alert: EdgefleetReplicaDown
        expr: up{job="edgefleet"} == 0 and on (job) up{job="edgefleet"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. The other replicas have its load."

      - alert: EdgefleetBrokerUnreachable
        expr: edgefleet_broker_connected == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the broker, and hears no device."

      - alert: EdgefleetOverloaded
        expr: rate(edgefleet_messages_dropped_total{reason="queue_full"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps dropping messages. Add a replica, or lengthen the heartbeat."

      - alert: EdgefleetBacklog
        expr: edgefleet_messages_queued > 5000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} messages waiting. Look at the database."

  # Every replica gives the same for these, so `max` makes one alert of them.
  - name: edgefleet-fleet
    rules:
      - alert: EdgefleetFleetSilent
        expr: |
          sum by (job) (rate(edgefleet_messages_total{channel="status"}[30m])) == 0
          and on (job) edgefleet_devices{connection="offline"} >= 5
          and on (job) edgefleet_broker_connected == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The broker is up, but no device has been heard for half an hour. Can they reach it?

      - alert: EdgefleetDevicesOffline
        expr: |
          (max by (job) (edgefleet_devices{connection="offline"}) >= 5)
          / sum by (job) (max by (job, connection) (edgefleet_devices)) > 0.2
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the devices are offline."

      - alert: EdgefleetRolloutHalted
        expr: max by (job) (edgefleet_rollouts{state="halted"}) > 0
        labels: { severity: warning }
        annotations:
          summary: A gate has halted a rollout. See `edgefleet rollout list`.

      - alert: EdgefleetModelFailing
        expr: |
          max by (job, model, version, target) (edgefleet_recent_errors)
          / (max by (job, model, version, target) (edgefleet_recent_requests) >= 100) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.model }}:{{ $labels.version }} fails {{ $value | humanizePercentage }}
            of its requests on {{ $labels.target }}.

      - alert: EdgefleetAlertsOpen
        expr: max by (job, code) (edgefleet_alerts_open) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Nobody has acknowledged {{ $labels.code }}. See `edgefleet alert list`."

      # These are signed daily, for 14 days.
      - alert: EdgefleetMetadataNotRenewed
        expr: |
          max by (job, role) (edgefleet_metadata_expiry_timestamp_seconds{role=~"snapshot|timestamp"})
          - time() < 10 * 86400
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: The server has stopped signing the {{ $labels.role }}, so installs will stop. See its log.

      # The server's own alert, `key_needed`, came 60 days earlier.
      - alert: EdgefleetKeyNeeded
        expr: |
          max by (job, role) (edgefleet_metadata_expiry_timestamp_seconds{role=~"root|targets"})
          - time() < 30 * 86400
        labels: { severity: critical }
        annotations:
          summary: The {{ $labels.role }} metadata has under 30 days left. See `edgefleet key renew --help`.
