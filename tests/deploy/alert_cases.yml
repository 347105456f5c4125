# For `promtool test rules`. Every rule has a case in which it fires, and one in which it must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: one replica goes, and then the other
    interval: 1m
    input_series:
      - { series: 'up{job="edgefleet",instance="a"}', values: 1x9 0x50 }
      - { series: 'up{job="edgefleet",instance="b"}', values: 1x29 0x30 }
    alert_rule_test:
      - { eval_time: 19m, alertname: EdgefleetReplicaDown }
      - eval_time: 20m
        alertname: EdgefleetReplicaDown
        exp_alerts:
          - exp_labels: { severity: warning, job: edgefleet, instance: a }
            exp_annotations: { summary: a cannot be scraped. The other replicas have its load. }
      - { eval_time: 34m, alertname: EdgefleetDown }
      - { eval_time: 45m, alertname: EdgefleetReplicaDown }
      - eval_time: 35m
        alertname: EdgefleetDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No server can be scraped. Devices keep serving, but get no updates." }

  - name: the broker restarts, and later stays away
    interval: 1m
    input_series:
      - { series: 'edgefleet_broker_connected{job="edgefleet",instance="a"}', values: 1 0 0 1x6 0x50 }
      - { series: 'edgefleet_messages_total{job="edgefleet",instance="a",channel="status"}', values: 0+9x9 81x50 }
      - { series: 'edgefleet_devices{job="edgefleet",instance="a",connection="offline"}', values: 9x60 }
    alert_rule_test:
      - { eval_time: 2m, alertname: EdgefleetBrokerUnreachable }
      - eval_time: 15m
        alertname: EdgefleetBrokerUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, job: edgefleet, instance: a }
            exp_annotations: { summary: "a cannot reach the broker, and hears no device." }
      - { eval_time: 55m, alertname: EdgefleetFleetSilent }

  - name: devices cannot reach a broker that is up
    interval: 1m
    input_series:
      - { series: 'edgefleet_broker_connected{job="edgefleet",instance="a"}', values: 1x60 }
      - { series: 'edgefleet_messages_total{job="edgefleet",instance="a",channel="status"}', values: 0+9x9 81x50 }
      - { series: 'edgefleet_devices{job="edgefleet",instance="a",connection="offline"}', values: 0x9 9x50 }
    alert_rule_test:
      - { eval_time: 35m, alertname: EdgefleetFleetSilent }
      - eval_time: 50m
        alertname: EdgefleetFleetSilent
        exp_alerts:
          - exp_labels: { severity: critical, job: edgefleet }
            exp_annotations:
              summary: The broker is up, but no device has been heard for half an hour. Can they reach it?

  - name: a burst passes, an overload lasts, and a noisy device is not one
    interval: 1m
    input_series:
      - { series: 'edgefleet_messages_dropped_total{instance="a",reason="queue_full"}', values: 0 50x19 50+50x20 }
      - { series: 'edgefleet_messages_dropped_total{instance="a",reason="rate_limit"}', values: 0+900x40 }
      - { series: 'edgefleet_messages_queued{instance="a"}', values: 0 9000 100x18 9000x20 }
    alert_rule_test:
      - { eval_time: 15m, alertname: EdgefleetOverloaded }
      - { eval_time: 1m, alertname: EdgefleetBacklog }
      - { eval_time: 15m, alertname: EdgefleetBacklog }
      - eval_time: 35m
        alertname: EdgefleetOverloaded
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, reason: queue_full }
            exp_annotations: { summary: "a keeps dropping messages. Add a replica, or lengthen the heartbeat." }
      - eval_time: 35m
        alertname: EdgefleetBacklog
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a has 9000 messages waiting. Look at the database. }

  - name: a quarter go offline, as two replicas tell it; in a tiny fleet that is nothing
    interval: 1m
    input_series:
      - { series: 'edgefleet_devices{job="large",instance="a",connection="offline"}', values: 10x39 25x40 }
      - { series: 'edgefleet_devices{job="large",instance="b",connection="offline"}', values: 10x39 25x40 }
      - { series: 'edgefleet_devices{job="large",instance="a",connection="online"}', values: 90x39 75x40 }
      - { series: 'edgefleet_devices{job="large",instance="b",connection="online"}', values: 90x39 75x40 }
      - { series: 'edgefleet_devices{job="tiny",connection="offline"}', values: 2x80 }
      - { series: 'edgefleet_devices{job="tiny",connection="online"}', values: 1x80 }
    alert_rule_test:
      - { eval_time: 69m, alertname: EdgefleetDevicesOffline }
      - eval_time: 70m
        alertname: EdgefleetDevicesOffline
        exp_alerts:
          - exp_labels: { severity: warning, job: large }
            exp_annotations: { summary: 25% of the devices are offline. }

  - name: a rollout halts, and nobody looks
    interval: 1m
    input_series:
      - { series: 'edgefleet_rollouts{instance="a",state="completed"}', values: 3x80 }
      - { series: 'edgefleet_rollouts{instance="a",state="halted"}', values: _x10 1x70 }
      - { series: 'edgefleet_rollouts{instance="b",state="halted"}', values: _x10 1x70 }
      - { series: 'edgefleet_alerts_open{instance="a",code="halted"}', values: _x10 1x70 }
      - { series: 'edgefleet_alerts_open{instance="b",code="halted"}', values: _x10 1x70 }
    alert_rule_test:
      - { eval_time: 9m, alertname: EdgefleetRolloutHalted }
      - eval_time: 10m
        alertname: EdgefleetRolloutHalted
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: A gate has halted a rollout. See `edgefleet rollout list`. }
      - { eval_time: 69m, alertname: EdgefleetAlertsOpen }
      - eval_time: 70m
        alertname: EdgefleetAlertsOpen
        exp_alerts:
          - exp_labels: { severity: info, code: halted }
            exp_annotations: { summary: Nobody has acknowledged halted. See `edgefleet alert list`. }

  - name: one artifact fails often, one seldom, and one is hardly asked
    interval: 1m
    input_series:
      - { series: 'edgefleet_recent_requests{model="birds",version="2",target="jetson"}', values: 1000x20 }
      - { series: 'edgefleet_recent_errors{model="birds",version="2",target="jetson"}', values: 80x20 }
      - { series: 'edgefleet_recent_requests{model="birds",version="2",target="cpu"}', values: 1000x20 }
      - { series: 'edgefleet_recent_errors{model="birds",version="2",target="cpu"}', values: 40x20 }
      - { series: 'edgefleet_recent_requests{model="birds",version="1",target="cpu"}', values: 4x20 }
      - { series: 'edgefleet_recent_errors{model="birds",version="1",target="cpu"}', values: 4x20 }
    alert_rule_test:
      - { eval_time: 9m, alertname: EdgefleetModelFailing }
      - eval_time: 10m
        alertname: EdgefleetModelFailing
        exp_alerts:
          - exp_labels: { severity: critical, model: birds, version: "2", target: jetson }
            exp_annotations: { summary: "birds:2 fails 8% of its requests on jetson." }

  # The test's clock starts at 0. The timestamp has ten days and an hour, the root 30 and an hour.
  - name: metadata nears its expiry
    interval: 1m
    input_series:
      - { series: 'edgefleet_metadata_expiry_timestamp_seconds{role="timestamp"}', values: 867600x90 }
      - { series: 'edgefleet_metadata_expiry_timestamp_seconds{role="snapshot"}', values: 1209600x90 }
      - { series: 'edgefleet_metadata_expiry_timestamp_seconds{role="root"}', values: 2595600x90 }
      - { series: 'edgefleet_metadata_expiry_timestamp_seconds{role="targets"}', values: 63072000x90 }
    alert_rule_test:
      - { eval_time: 60m, alertname: EdgefleetMetadataNotRenewed }
      - { eval_time: 60m, alertname: EdgefleetKeyNeeded }
      - eval_time: 80m
        alertname: EdgefleetMetadataNotRenewed
        exp_alerts:
          - exp_labels: { severity: critical, role: timestamp }
            exp_annotations: { summary: "The server has stopped signing the timestamp, so installs will stop. See its log." }
      - eval_time: 80m
        alertname: EdgefleetKeyNeeded
        exp_alerts:
          - exp_labels: { severity: critical, role: root }
            exp_annotations: { summary: The root metadata has under 30 days left. See `edgefleet key renew --help`. }
