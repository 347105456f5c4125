# Two replicas of the server, with Mosquitto and PostgreSQL. See docs/shipping.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: edgefleet
resources: [namespace.yaml, database.yaml, server.yaml, broker.yaml]

# Add a `newName` to each, for the registry to which you pushed it.
images:
  - { name: edgefleet-server, newTag: 0.2.0 }
  - { name: edgefleet-broker, newTag: 0.2.0 }

# Your names for the load balancers of the services `enrolment` and `broker`. Devices remember them.
configMapGenerator:
  - name: hosts
    literals:
      - ENROLMENT_HOST=fleet.example.org
      - BROKER_HOST=mqtt.example.org
